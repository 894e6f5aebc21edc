"""What the model knows of a card: latencies and rates, each measured by a probe kernel."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Speeds:
    """Times are in cycles of `clock`. A field is None where the card lacks the instruction."""

    clock: float  # cycles a second

    # Launches, back to back in a CUDA graph.
    launch: float  # an empty kernel
    dependent_launch: float | None  # the same, as a dependent of the kernel before
    block_start: float  # between two empty blocks on one SM: this, and
    warp_start: float  # this for each of a block's warps
    block_turnaround: float  # from a block's end to the start of one that needed its room

    # Latencies, from an instruction's issue to that of one which uses its result.
    constant_latency: float  # a load from constant memory, with the index in a register
    sfu_latency: float  # ex2
    fp64_latency: float
    shuffle_latency: float
    shared_latency: float
    l1_latency: float
    l2_latency: float
    dram_latency: float
    atomic_latency: float  # an atomicAdd in L2
    fence_latency: float  # __threadfence() after a store
    barrier_latency: float  # __syncthreads() in a block of four warps
    mbarrier_latency: float | None  # from an arrival to the end of another warp's wait
    cluster_barrier_latency: float | None
    tma_latency: float | None  # a small box from L2, to the end of the wait for it
    wgmma_latency: float | None  # what a lone wgmma takes beyond its time on the tensor cores

    # For how long one warp's instruction keeps a unit of its scheduler's quarter of the SM busy.
    fp32_cycles: float  # FFMA
    half_cycles: float  # HFMA2
    multiply_cycles: float  # IMAD
    integer_cycles: float  # LOP3
    fp64_cycles: float  # DFMA
    sfu_cycles: float  # MUFU
    convert_cycles: float  # F2I

    # FLOP a cycle of one SM, on random float16 values with float32 sums, while every SM is busy.
    mma_flops: float
    wgmma_flops: float | None

    # For how long one SM's L1 cache and shared memory are busy.
    wavefront_cycles: float  # a pass over the banks
    shuffle_cycles: float
    line_cycles: float  # each 128-byte line of a scattered load that hits
    shared_atomic_cycles: float  # each lane of an integer atomicAdd, all on one address

    # Bytes a cycle.
    port_bytes: float  # from L2 to one SM, with the others idle
    l2_read_bytes: float  # from L2 to all SMs
    l2_scattered_bytes: float  # the same, if each sector is in another line
    l2_write_bytes: float
    l2_scattered_write_bytes: float  # of sectors, if 4 bytes of each are written, in another line
    dram_read_bytes: float
    dram_copy_bytes: float  # read and written, added up
    dram_write_bytes: float
    dram_scattered_bytes: float  # of sectors that are read at random

    # Atomic additions in L2, over the whole card.
    atomic_cycles: float  # for each warp's request, if one lane of each adds to the same float
    atomic_lane_cycles: float  # for each lane, if all of them do
    atomic_sector_cycles: float  # for each sector, if the addresses are spread out

    l1_bytes: int  # of one SM, shared memory included
    l2_usable_bytes: int  # the largest array that all SMs can read again and again from L2
