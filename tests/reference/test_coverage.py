import fnmatch
import re
from pathlib import Path

from tests.reference.vectors import FOLDER


def test_every_stored_case_has_a_test():
    sources = "".join(path.read_text() for path in Path(__file__).parent.glob("test_*.py"))
    patterns = re.findall(r'@cases\("([^"]+)"\)', sources)
    names = [path.stem for path in FOLDER.glob("*.npz")]
    assert names
    assert [name for name in names if not any(fnmatch.fnmatch(name, p) for p in patterns)] == []
