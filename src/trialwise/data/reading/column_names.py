"""What a column's name suggests. `column_roles` confirms each suggestion against the values."""

import re
from collections.abc import Iterable
from functools import lru_cache

SUBJECT_COLUMNS = ("subject", "subj_idx", "participant_id")
"""Names that need no option: ours, HDDM's, and that of HSSM and BIDS."""

NO_RESPONSE = re.compile(r"miss|omi[st]|no[ _-]?resp|timed?[ _-]?out|too[ _-]?(late|slow)", re.IGNORECASE)
PRACTICE = re.compile(r"prac|train|tutorial|warm_?up|demo(?!graph)", re.IGNORECASE)

# Patterns over the words of a name, as `split_words` returns them.
RESPONSE_TIME = r"rts?|(response|reaction|resp|react) ?times?|reaktionszeit"
WEAK_RESPONSE_TIME = r"((response|resp) )?latency|((decision|choice) ?)?times?"
SCORE = r"(is ?)?correct|corr?|acc|accuracy|correctness|score"
ERROR = r"(is ?)?(err|errors?|incorrect)"
KEY = (
    r"choice|response|resp|r|keys?|key ?press(ed)?|(pressed|response|resp) ?(keys?|button)|button( pressed)?"
    r"|clicked name"
)
CORRECT_KEY = r"(correct|corr) ?(response|resp|key|ans|answer|button)|cresp|s"
TIMEOUT_FLAG = r"(is ?)?(timed? ?out|no ?resp(onse)?|omission)"
REWARD = r"reward|rew|outcome|feedback|payoff"
EVENT_KIND = (
    r"((trial|event|zone|screen|row) ?)?(type|kind)|(trial|event) ?(code|id|name)|event|task|test part|sender"
    r"|display|screen( name)?|procedure( \w+)?"
)
TRIAL_COUNTER = r"trial( ?(n|nr|no|num|number|index))?"
ONSET = re.compile(r"onset|start|\bstim\w* (on|time)")
DESIGN_VARIABLE = re.compile(
    r"bl(oc)?k|sess|run|day|date|phase|stage|part\b|half|round|game|cond|task|type|level|list|set|group|stim"
    r"|item|cue|pair|diff|speed|exp"
)
DERIVED = re.compile(
    r"\b(avg|average|mean|median|total|sum|sd|min|max|prev|previous|last|next|lag|log|z|cum|cumulative"
    r"|onset|offset|absolute|limit|deadline|count|rt time)\b"
)
"""Summaries, transforms and timestamps of a time or a score."""
AUXILIARY = re.compile(
    rf"{PRACTICE.pattern}|instr|\b(ready|fix|fixation|feedback|conf|confidence|rating|break|welcome|consent)\b"
)
"""Parts of an experiment that collect responses and are not its task."""

# The likeliest first. They are matched against names without spaces, dots or underscores.
_ID_SUFFIX = r"(s|n|nr|no|num|number|code|name|idx|index|(private)?id)?"
_SUBJECT_NAMES = (
    rf"(participant|person|subject|subj|sub|proband|ppt|pp|vp){_ID_SUFFIX}",
    r"pid|sid|id|participantpublicid|prolificp?id|workerid",
)
# These may also name a stimulus or a device, so their values must come in long runs.
_INDIVIDUAL_NAME = re.compile(
    r"(monkey|mouse|rat|animal|pigeon|bird|dog|fish|bee|observer|patient|child|infant|listener|rater|user"
    rf"|student|player|individual|respondent|worker|teilnehmer|sujet|sujeto|sbj|sjt?|ppn|vpn|ss){_ID_SUFFIX}"
    r"|(id|code)(participant|subject|sub|code)|(p|s|part)(id|nr|no|num|number|code)|uu?id|name|code|initials"
    r"|.+(participant|subject|subj)(id|nr|code)?|(participant|subject|subj).*(id|nr|code)|(sona|mturk|anon)id"
)
AMBIGUOUS_SUBJECT_NAMES = frozenset({"part", "p", "s"})
"""Abbreviations of participant or subject that may also mean a part or a session of the experiment."""
_UNITS = frozenset({"in", "s", "sec", "secs", "seconds", "ms", "msec", "millis", "milliseconds"})


@lru_cache(maxsize=4096)
def split_words(name: str) -> str:
    """Return a name's words in lower case without units: "response key" for ResponseKey."""
    words = re.findall(r"RTs|[A-Z]+(?![a-z])|[^\W\d_][^\W\d_A-Z]*|\d+", name)
    words = [word.casefold() for word in words]
    return " ".join([word for word in words if word not in _UNITS] or words)


@lru_cache(maxsize=16384)
def find_stems(name: str, role: str) -> frozenset[str]:
    """Return what remains of a name without the words that match `role`, for each way to match it.

    Columns that share a stem belong together: `Stim.RT` and `Stim.ACC` have the stem "stim". The stem of
    `rt` is "", and a name that lacks the role has none.
    """
    words = split_words(name).split()
    return frozenset(
        " ".join(words[:start] + words[stop:])
        for start in range(len(words))
        for stop in range(start + 1, min(start + 3, len(words)) + 1)
        if re.fullmatch(role, " ".join(words[start:stop]))
    )


def has_role(name: str, role: str) -> bool:
    """Whether the whole name matches `role`."""
    return bool(re.fullmatch(role, split_words(name)))


def has_outcome_column(columns: Iterable[str]) -> bool:
    """Whether any name suggests a trial's response or its time."""
    return any(
        (find_stems(name, RESPONSE_TIME) or has_role(name, f"latency|choice|response|{SCORE}"))
        and not DERIVED.search(split_words(name))
        for name in columns
    )


def _strip_punctuation(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def find_subject_names(columns: Iterable[str]) -> list[str]:
    """Return the columns whose names mean a subject, the likeliest first."""
    stripped = {name: _strip_punctuation(name) for name in columns}
    return [name for pattern in _SUBJECT_NAMES for name in stripped if re.fullmatch(pattern, stripped[name])]


def may_name_individuals(name: str) -> bool:
    return bool(_INDIVIDUAL_NAME.fullmatch(_strip_punctuation(name)))
