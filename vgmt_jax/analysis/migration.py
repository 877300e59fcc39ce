"""Keeps the valid results of an analysis in format version 1, whose tests were not calibrated."""

import msgspec

from vgmt_jax.analysis.records import Analysis
from vgmt_jax.analysis.verdict import TEXT_ONLY, UNTESTED, Verdict

FIRST_CALIBRATED_VERSION = 2
# The verdicts that rest on no p-value, by their spelling in version 1.
_VALID_VERDICTS = {"takes no picture": TEXT_ONLY, "was not tested": UNTESTED}


def remove_outdated_results(analysis: Analysis, cause: str) -> Analysis:
    """Removes a verdict that rests on p-values, and the uniform attention baseline.

    The p-values themselves need no removal: `get_comparison` returns none of version 1.

    Args:
        analysis: An analysis of format version 1.
        cause: Why it cannot be computed again.
    """
    findings = analysis.findings
    if findings.decoder_attention is not None:
        attention = msgspec.structs.replace(findings.decoder_attention, uniform_percent=None)
        findings = msgspec.structs.replace(findings, decoder_attention=attention)
    withdrawn = Verdict(
        "has no current verdict",
        "Its stored analysis has format version 1, whose p-values are invalid, and it cannot "
        f"be analyzed again: {cause}",
    )
    verdict = _VALID_VERDICTS.get(analysis.verdict, withdrawn)
    return msgspec.structs.replace(
        analysis, findings=findings, verdict=verdict.answer, reason=verdict.reason
    )
