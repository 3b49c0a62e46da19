import gzip
import tempfile
from pathlib import Path

from relay.store.schema import latest_version
from tests.backups.kept import DUMPS, make

with tempfile.TemporaryDirectory() as folder:
    path = DUMPS / f"{latest_version():03}.sql.gz"
    path.write_bytes(gzip.compress(make(Path(folder)), mtime=0))
print(f"Wrote {path}")
