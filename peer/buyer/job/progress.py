"""How far a job is, by what it prints: a progress bar's percentage, or `step 3/10` and the like."""

import re

TAIL_BYTES = 400
_FORMS = re.compile(
    rb"(\d{1,3})%\||(?:epoch|step|iter|iteration|batch)[ :\[]{0,3}(\d{1,12}) ?(?:/|of) ?(\d{1,12})",
    re.IGNORECASE,
)


def share_done(output: bytes) -> float | None:
    if not (found := _FORMS.findall(output[-TAIL_BYTES:])):
        return None
    percent, done, total = found[-1]
    done, total = (int(percent), 100) if percent else (int(done), int(total))
    return round(done / total, 4) if total and done <= total else None
