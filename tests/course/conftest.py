import pytest
from IPython.core.interactiveshell import InteractiveShell


@pytest.fixture
def shell():
    """An IPython shell that has `%%cuda`."""
    shell = InteractiveShell.instance()
    shell.run_line_magic("load_ext", "kernelsteps")
    yield shell
    InteractiveShell.clear_instance()
