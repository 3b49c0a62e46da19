import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def code_blocks(page, language):
    """The examples in one language on a page of docs/."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)
