"""Messages that are enqueued by the clock. `docs/schedules.md` describes them."""

from relay.schedules.managing import aadd as aadd
from relay.schedules.managing import add as add
from relay.schedules.managing import afire as afire
from relay.schedules.managing import apause as apause
from relay.schedules.managing import aremove as aremove
from relay.schedules.managing import aresume as aresume
from relay.schedules.managing import fire as fire
from relay.schedules.managing import pause as pause
from relay.schedules.managing import remove as remove
from relay.schedules.managing import resume as resume
