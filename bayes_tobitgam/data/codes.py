"""The words and flags of laboratory results, and the censoring status that each stands for.

The `WQX_` constants are the Water Quality Portal's detection conditions and measure qualifiers.
They are the US EPA's WQX domain values, as listed in USEPA/EPATADA (commit 491fe5b), in
WQXResultDetectionConditionRef.rda and WQXMeasureQualifierCodeRef.rda, with the legacy conditions
that EPATADA adds. Two sets are omitted, so that they need `codes=`: those that mean something else
at other agencies (A, C, DL, E, F, G, K, L, LL, LO, O, P, T, Y, * and +), and those that do not say
whether the number is a result or a limit (AR, HH, K9, K11, LF, LR, MDL, NW, PNQ, PQL, RMAX, RVB and
ZZ).
"""

import re
from collections.abc import Mapping
from enum import IntEnum
from unicodedata import normalize

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ..exceptions import TobitGAMError
from ..utils.validation import format_value, require_choice
from .columns import parse_plain_number, to_level


class CensoringStatus(IntEnum):
    """The censoring status that a word, a sign or a flag denotes."""

    UNSPECIFIED = 0  # No information on censoring.
    EXACT = 1
    LEFT = 2
    UNDETECTED = 3  # Left-censored; a value of zero beside it is a placeholder, not a limit.
    RIGHT = 4
    CENSORED = 5  # The side is not stated.
    MISSING = 6
    ESTIMATED = 7  # Measured, though perhaps beyond its limit.
    ACCEPTED = 8  # As ESTIMATED, for a qualifier that `codes` maps to "exact".


StatusArray = NDArray[np.int8]

LEFT_CENSORED_STATUSES = (CensoringStatus.LEFT, CensoringStatus.UNDETECTED)
EXACT_STATUSES = (CensoringStatus.EXACT, CensoringStatus.ACCEPTED)
# A result with one of these statuses is neither marked as censored nor flagged as uncensored.
NEUTRAL_STATUSES = (
    CensoringStatus.UNSPECIFIED,
    CensoringStatus.ESTIMATED,
    CensoringStatus.ACCEPTED,
)

# Bit flags for where a word occurs.
RESULT_CONTEXT = 1  # Alone, as the whole result.
QUALIFIER_CONTEXT = 2  # Beside a number.
FLAG_CONTEXT = 4  # In a column of flags.
_ANY_CONTEXT = RESULT_CONTEXT | QUALIFIER_CONTEXT | FLAG_CONTEXT

_MAX_NUMERIC_FLAG = 99
_TRUE_KEYS = ("true", "1", "y", "yes")
_FALSE_KEYS = ("false", "0", "n", "no")
_DETECTED_KEYS = {"detect", "detected", "detectedandquantified"}
_NO_SIGNAL_WORDS = (
    "U, ND, N/D, TND, Non-detect, Not Detected, None Detected, Undetected, Undetectable, "
    "Target Not Detected"
)
_STATUS_BY_MEANING = {
    "exact": CensoringStatus.EXACT,
    "left": CensoringStatus.UNDETECTED,
    "right": CensoringStatus.RIGHT,
    "missing": CensoringStatus.MISSING,
}

WQX_BELOW_LIMIT_CONDITIONS = (
    "Below Daily Detection Limit, Below Detection Limit, Below Long-term Blank-basd Dt Limit, "
    "Below Method Detection Limit, Below Reporting Limit, Below Sample-specific Detect Limit, "
    "Below System Detection Limit, Between Inst Detect and Quant Limit, Detected Not Quantified, "
    "Not Detected, Not Detected at Detection Limit, Not Detected at Reporting Limit, Not Present, "
    "Present Below Quantification Limit, Trace, *Non-detect, *Not Detected, *Present, *Present <QL"
)
WQX_ABOVE_LIMIT_CONDITIONS = (
    "Above Operating Range, Present Above Quantification Limit, *Present >QL"
)
WQX_NO_RESULT_CONDITIONS = "Not Reported, *Not Reported, Unable to Measure"
WQX_REMARK_CONDITIONS = (
    "High Moisture, Reported in Raw Data (attached), Value Decensored, "
    "Value affected by contamination"
)

WQX_BELOW_LIMIT_CODES = "2-5B, <2B, BQL, BRL, CUG, D>T, IDL, KK, LT, LT;MDL, LTGTE, RNON, TR, U"
WQX_ABOVE_LIMIT_CODES = "EE, GT"
WQX_NO_RESULT_CODES = "CAN, CBC, DEE, EC, EER, JCW, LAC, LBF, NAI, NLBL, NLRO, NRP, NRR, NSQ, R"
WQX_ESTIMATE_CODES = (
    "%, ALK, AP, B, CKB, CKBJ, CKG, CKJ, DEC, ECI, EMPC, ESD, EST, EVA, EVAD, EVID, GXB, HE, HVER, "
    "I, J, J+, J-, J-1, J-R, LE, LLS, PK, RPDX, SBB, X"
)
# Notes on handling and quality control, which leave the result as it is.
WQX_REMARK_CODES = (
    "#, $, &, (, ), AC, AL, ALT, B3, BAC, BS, BSR, BT, BVER, C25, C40, CAJ, CBG, CBL, CC, CDI, CG, "
    "CLC, CNT, CON, CSR, D, DE, DI, DIL, DOM, DT, EFAI, EMCL, EX, F1, F2, F3, F4, F5, F6, F7, FDB, "
    "FDC, FDL, FEQ, FFB, FFD, FFS, FFT, FH, FIS, FL, FLA, FLC, FLD, FLS, FMD, FMS, FPC, FPP, FPR, "
    "FQC, FRS, FS, FSD, FSL, FSP, FUB, GR4, H, H2, H3, H4, H5, HF, HIB, HICC, HIM, HLBL, HMSD, "
    "HMSR, HNRO, HQ, HTH, HTI, HV, ICA, ICM, INT, IQCOL, IS, ISAC, ISP, ISPC, ISPT, ISR**, ITNA, "
    "ITNM, JCN, K10, K12, K5, K6, K7, K8, KCF, KCX, LCS, LICC, LIS, LLBL, LMSD, LMSR, LNRO, LOB, "
    "LOPR, LQ, LSSR, LVER, M3, M4, M6F, MHA, MI, MSD, MSI, MSR, NFNS, NHS, NN, NPNF, NRB, NRO, "
    "NRS, OA3, OS3, OT, OTHER, OUT, PAM, PB, PP, PPD, PRE, Q, QC, QCI, RA, RC, REC, REX, RIN, "
    "RLRS, RNAF, RP, RPO, RR, RV, S2, SCA, SCF, SCP, SCX, SD%EL, SDROL, SLB, SM, SS, SSR, SSRV, "
    "STE, SUB, SUS, T5, TMLF, TOC, TT, UDL, UDQ, UNC, V, V1, VS, VVRR, VVRR2, ^"
)

# Estimates and remarks above that elsewhere abbreviate a limit or a non-detect: ICES's D and Q, the
# French LQ (limite de quantification), the German n.n. (nicht nachweisbar), "limit of blank",
# "less or equal", "under detection limit" and the like.
WQX_AMBIGUOUS_CODES = "AL, BT, D, LE, LOB, LQ, NN, OUT, PRE, Q, UDL, UDQ"

_WIDELY_USED_FLAGS = (
    "BQL, BRL, DIL, EST, IDL, OTHER, Below Detection Limit, Below Method Detection Limit, "
    "Below Reporting Limit, Detected Not Quantified, Not Detected, Not Present, Not Reported, Trace"
)
_WQX_CONDITIONS = (
    WQX_BELOW_LIMIT_CONDITIONS,
    WQX_ABOVE_LIMIT_CONDITIONS,
    WQX_NO_RESULT_CONDITIONS,
    WQX_REMARK_CONDITIONS,
)
_WQX_QUALIFIERS = (
    WQX_BELOW_LIMIT_CODES,
    WQX_ABOVE_LIMIT_CODES,
    WQX_NO_RESULT_CODES,
    WQX_ESTIMATE_CODES,
    WQX_REMARK_CODES,
)
# Flags that identify a column as the Portal's. Every agency has codes of one or two letters.
WQX_DISTINCTIVE_FLAGS = frozenset(
    flag
    for flag in ", ".join([*_WQX_CONDITIONS, *_WQX_QUALIFIERS]).split(", ")
    if len(flag) > 2 or flag[-1].isdigit()
).difference(WQX_AMBIGUOUS_CODES.split(", "), _WIDELY_USED_FLAGS.split(", "))

_LOWER_LIMIT_NAMES = (
    "LOD, LLOD, LLD, LOQ, LLOQ, LLQ, LOR, DL, EDL, IDL, MDL, QL, LQL, MQL, PQL, RL, LRL, MRL, "
    "LDL, LOB, LD, LQ, CRDL, CRQL, SDL, SQL, MDA, MDC, "
    "BDL, BLD, BLQ, BQL, BLOQ, BLLOQ, Detection Limit, Quantification Limit, Quantitation Limit, "
    "Reporting Limit, Limit of Detection, Limit of Quantification, Limit of Quantitation"
)
_UPPER_LIMIT_NAMES = (
    "ULOQ, ULQ, UQL, ULOD, ULD, UDL, LOQ, ALQ, AQL, ALOQ, Quantification Limit, Quantitation Limit"
)


def _prefix_limit_names(prefixes: str, names: str) -> str:
    """Return each prefix joined to each name, as in "<LOD". All three lists are comma-separated."""
    return ", ".join(prefix + name for prefix in prefixes.split(", ") for name in names.split(", "))


def _normalize_word(word: object) -> str:
    """Return the lookup key of `word`: lower case, without spaces or inner periods and hyphens."""
    text = normalize("NFKC", str(word)).casefold()
    return re.sub(r"[\s_]|(?<=[a-z])\.|(?<=[a-z])-(?=[a-z])", "", text)


# Each row has a status, the contexts in which it applies, and its words. Later rows take priority.
_STATUS_TABLE: list[tuple[CensoringStatus, int, str]] = [
    (CensoringStatus.UNSPECIFIED, RESULT_CONTEXT | FLAG_CONTEXT, "NA, N/A, #N/A, NaN, null"),
    (CensoringStatus.UNSPECIFIED, QUALIFIER_CONTEXT | FLAG_CONTEXT, "detected"),
    (CensoringStatus.UNSPECIFIED, FLAG_CONTEXT, f"{WQX_REMARK_CONDITIONS}, {WQX_REMARK_CODES}"),
    (CensoringStatus.ESTIMATED, QUALIFIER_CONTEXT | FLAG_CONTEXT, "J, J+, J-, EST, estimated"),
    (CensoringStatus.ESTIMATED, FLAG_CONTEXT, WQX_ESTIMATE_CODES),
    (CensoringStatus.EXACT, FLAG_CONTEXT, "=, ==, none, detect, Detected and Quantified"),
    (CensoringStatus.EXACT, FLAG_CONTEXT, "false, 0, N, no, uncensored"),
    (CensoringStatus.CENSORED, FLAG_CONTEXT, "true, 1, Y, yes, censored"),
    (CensoringStatus.LEFT, FLAG_CONTEXT, "left, <, <=, ≤"),
    (CensoringStatus.RIGHT, FLAG_CONTEXT, f"right, >, >=, ≥, {WQX_ABOVE_LIMIT_CODES}"),
    (CensoringStatus.UNDETECTED, FLAG_CONTEXT, WQX_BELOW_LIMIT_CODES),
    (CensoringStatus.MISSING, FLAG_CONTEXT, WQX_NO_RESULT_CODES),
    (
        CensoringStatus.UNDETECTED,
        _ANY_CONTEXT,
        "U, UJ, ND, N/D, <ND, BDL, BMDL, BLD, BLQ, BQL, BLOQ, BLLOQ, BRL, TND, Non-detect, "
        "None Detected, Undetected, Undetectable, Target Not Detected, less than, LT, "
        f"{_prefix_limit_names('<, <=, ≤, Below, less than', _LOWER_LIMIT_NAMES)}, "
        f"{WQX_BELOW_LIMIT_CONDITIONS}",
    ),
    (
        CensoringStatus.RIGHT,
        _ANY_CONTEXT,
        "ALQ, AQL, ALOQ, TNTC, Too Numerous To Count, greater than, GT, "
        f"{_prefix_limit_names('>, >=, ≥, Above, greater than', _UPPER_LIMIT_NAMES)}, "
        f"{WQX_ABOVE_LIMIT_CONDITIONS}",
    ),
    (
        CensoringStatus.MISSING,
        _ANY_CONTEXT,
        "R, Rejected, Invalid, Failed, Missing, Not Done, No Result, No Sample, Not Sampled, "
        f"Not Analysed, Not Analyzed, Not Tested, Not Measured, QNS, {WQX_NO_RESULT_CONDITIONS}",
    ),
]
_DEFAULT_STATUSES = {
    (context, _normalize_word(word)): status
    for status, contexts, words in _STATUS_TABLE
    for word in words.split(", ")
    for context in (RESULT_CONTEXT, QUALIFIER_CONTEXT, FLAG_CONTEXT)
    if context & contexts
}
_AMBIGUOUS_KEYS = {_normalize_word(code) for code in WQX_AMBIGUOUS_CODES.split(", ")}
_NO_SIGNAL_KEYS = {_normalize_word(word) for word in _NO_SIGNAL_WORDS.split(", ")}


class CodeVocabulary:
    """The status of each word: from the user's `codes` if they map it, or else the default."""

    def __init__(self, codes: Mapping[str, str]) -> None:
        self._status_by_code = {
            code: _get_user_status(code, meaning) for code, meaning in codes.items()
        }
        self._status_by_key: dict[str, CensoringStatus | None] = {
            _normalize_word(code): status for code, status in self._status_by_code.items()
        }
        self._flag_status_by_key = _add_boolean_synonyms(self._status_by_key)

    @property
    def has_numeric_flag_codes(self) -> bool:
        """Whether `codes` gives a censoring status to a numeric flag other than 0 and 1."""
        return any(
            parse_plain_number(code) in range(2, _MAX_NUMERIC_FLAG + 1)
            for code, status in self._status_by_code.items()
            if status != CensoringStatus.MISSING
        )

    def get_status(self, word: str, context: int) -> CensoringStatus | None:
        """Return the status of `word` in `context`, or None if it is unknown there."""
        key = _normalize_word(word)
        user_statuses = self._flag_status_by_key if context == FLAG_CONTEXT else self._status_by_key
        fallback = None if word else CensoringStatus.UNSPECIFIED
        default = _DEFAULT_STATUSES.get((context, key), fallback)
        status = self._status_by_code.get(word, user_statuses.get(key, default))
        qualifiers = split_qualifiers(word)
        if status is None and context != RESULT_CONTEXT and len(qualifiers) > 1 and all(qualifiers):
            status = _combine_qualifier_statuses(set(map(self._get_list_item_status, qualifiers)))
            # Only a column of flags can show which agency's codes these are.
            if context == QUALIFIER_CONTEXT and self.find_ambiguous_codes(word, status):
                return None
        return status

    def get_sentinel_statuses(self, has_flags: bool) -> dict[float, CensoringStatus]:
        """Return the status of each number, such as -999, that `codes` maps as a placeholder.

        If `has_flags`, small whole numbers are excluded: they are the codes of flags.
        """
        statuses = {
            parse_plain_number(code): status for code, status in self._status_by_code.items()
        }
        numeric_flags = range(_MAX_NUMERIC_FLAG + 1) if has_flags else ()
        return {
            number: status
            for number, status in statuses.items()
            if number is not None and number not in numeric_flags and status not in EXACT_STATUSES
        }

    def find_ambiguous_codes(self, word: str, status: CensoringStatus | None) -> list[str]:
        """Return the unmapped codes in `word` that would censor it at another agency."""
        if status not in NEUTRAL_STATUSES or self.is_user_code(word):
            return []
        return [
            code
            for code in split_qualifiers(word)
            if _normalize_word(code) in _AMBIGUOUS_KEYS and not self.is_user_code(code)
        ]

    def is_user_code(self, word: str) -> bool:
        """Return whether `codes` maps `word`, in any letter case or spacing."""
        return _normalize_word(word) in self._status_by_key

    def is_mapped_flag(self, flag: str) -> bool:
        """Return whether `codes` maps the flag, or a synonym such as True for Y."""
        return self._flag_status_by_key.get(_normalize_word(flag)) is not None

    def is_detection_flag(self, flag: str) -> bool:
        """Return whether `flag` means detected: that word, or a yes that is mapped to "exact"."""
        key = _normalize_word(flag)
        if key in _TRUE_KEYS:
            return self.get_status(flag, FLAG_CONTEXT) == CensoringStatus.EXACT
        return key in _DETECTED_KEYS

    def is_side_unspecified(self, word: str) -> bool:
        """Return whether `word` means only "no signal", as an unmapped ND does, unlike <LOD."""
        return _normalize_word(word) in _NO_SIGNAL_KEYS and not self.is_user_code(word)

    def _get_list_item_status(self, qualifier: str) -> CensoringStatus | None:
        """Return a qualifier's status in a list, where one mapped to "exact" overrides no other."""
        status = self.get_status(qualifier, FLAG_CONTEXT)
        if status == CensoringStatus.EXACT and self.is_user_code(qualifier):
            return CensoringStatus.UNSPECIFIED
        return status


def validate_codes(codes: object) -> dict[str, str]:
    """Return the option `codes` with each key as text. A missing key becomes the empty string."""
    if not isinstance(codes, Mapping | None):
        raise TobitGAMError(
            'codes= must be a dict, such as {"K": "left", "E": "exact"}; got '
            f"{format_value(codes)}."
        )
    validated = {}
    for code, meaning in (codes or {}).items():
        require_choice(f"In codes, the meaning of {code!r}", meaning, _STATUS_BY_MEANING)
        text = "" if pd.isna(code) is True else str(to_level(code))
        validated[text] = meaning
    return validated


def split_qualifiers(word: str) -> list[str]:
    """Return the qualifiers in a list such as "H;U"."""
    return [qualifier.strip() for qualifier in re.split("[;,]", word)]


def parse_boolean_flag(flag: str) -> bool | None:
    """Return the value of a yes-or-no flag, or None for any other flag."""
    key = _normalize_word(flag)
    if key in (*_TRUE_KEYS, "censored"):
        return True
    if key in (*_FALSE_KEYS, "uncensored"):
        return False
    return None


def is_null_flag(flag: str) -> bool:
    """Return whether the flag is empty, or spells a null such as "N/A"."""
    status = _DEFAULT_STATUSES.get((RESULT_CONTEXT, _normalize_word(flag)))
    return not flag or status == CensoringStatus.UNSPECIFIED


def _get_user_status(code: str, meaning: str) -> CensoringStatus:
    """Return the status for one entry of `codes`.

    A qualifier such as E that is mapped to "exact" is accepted even beyond its limit. A yes-or-no
    flag such as Y is not.
    """
    default = _DEFAULT_STATUSES.get((FLAG_CONTEXT, _normalize_word(code)))
    is_qualifier = default not in (CensoringStatus.EXACT, CensoringStatus.CENSORED)
    if meaning == "exact" and code and is_qualifier:
        return CensoringStatus.ACCEPTED
    return _STATUS_BY_MEANING[meaning]


def _add_boolean_synonyms(
    statuses: dict[str, CensoringStatus | None],
) -> dict[str, CensoringStatus | None]:
    """Return `statuses` extended to every spelling of yes and no, if it has any of them.

    Mapping Y also maps True and 1, and leaves N unknown until it is mapped too.
    """
    extended = dict(statuses)
    if any(key in statuses for key in (*_TRUE_KEYS, *_FALSE_KEYS)):
        for synonyms in (_TRUE_KEYS, _FALSE_KEYS):
            status = next((statuses[key] for key in synonyms if key in statuses), None)
            extended = dict.fromkeys(synonyms, status) | extended
    return extended


def _combine_qualifier_statuses(statuses: set[CensoringStatus | None]) -> CensoringStatus | None:
    """Return the status of a list of qualifiers, or None if one is unknown or they conflict."""
    if statuses & {None, CensoringStatus.EXACT, CensoringStatus.CENSORED}:
        return None
    if CensoringStatus.MISSING in statuses:
        return CensoringStatus.MISSING
    if CensoringStatus.RIGHT in statuses:
        return CensoringStatus.RIGHT if statuses.isdisjoint(LEFT_CENSORED_STATUSES) else None
    by_priority = (
        CensoringStatus.UNDETECTED,
        CensoringStatus.LEFT,
        CensoringStatus.ESTIMATED,
        CensoringStatus.ACCEPTED,
    )
    for status in by_priority:
        if status in statuses:
            return status
    return CensoringStatus.UNSPECIFIED
