"""The model's figures that no probe measures. They are the same for every kernel and card.

They were chosen on two thirds of the kernels in tests/accuracy, and are judged on the rest.
"""

# In cycles.
JUMP = 8  # what a branch that is taken loses while the next instruction is fetched
ASIDE = 25  # the latency of an instruction that reads a special register or an mbarrier
OPERANDS = 8  # in which a unit reads the registers of an instruction that it has taken
BARRIER = 2  # for each warp that comes to one: CUDA's guide gives 16 threads a cycle
CONSTANT_TURN = 2  # for each further address of a load from constant memory. No launch tests it
QUEUE = 40  # of work that can wait for the SFU or for L1, before a warp must wait too
MISS_QUEUE = 400  # likewise of requests on their way to L2

CALL_INSTRUCTIONS = 50  # in one of the assembler's own routines, such as a long division
TAGS = 4  # the lines that L1 looks up in a cycle
TABLE_ROOM = 0.5  # the share of L1 in which a table lasts from one block to the next

# A request to DRAM may meet a refresh, a closed row, or a queue at its own channel. So it is late
# by a random time, whose mean is this share of the latency when DRAM is idle, and when it is busy.
IDLE_DELAY, BUSY_DELAY = 0.05, 0.35
LOAD_WINDOW = 1000  # cycles, over which that load is averaged
# If many blocks read a line at about the same time, only one gets it from DRAM, but others wait for
# that too. The share of DRAM's latency that they see is the share of its bytes, to this power.
WAITING_POWER = 0.5
TOGETHER = 0.3  # the share of L2's time that such blocks save, since their requests are merged
