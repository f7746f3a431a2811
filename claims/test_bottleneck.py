"""Claim 1: the operators are the model's only path from its input to its output."""

from pytest import mark

from cl33.api import Expected, Subject


@mark.claim("bottleneck.native_ppl", cuts=["native"])
def test_native_perplexity(subject: Subject, expected: Expected) -> None:
    expected.check(subject.score().perplexity)


@mark.claim("bottleneck.ops_off_ppl", cuts=["ops_off"])
def test_ops_off_perplexity(subject: Subject, expected: Expected) -> None:
    expected.check(subject.score("ops_off").perplexity)


@mark.claim("bottleneck.ratio", cuts=["native", "ops_off"])
def test_ratio_of_ops_off_to_native(subject: Subject, expected: Expected) -> None:
    expected.check(subject.ratio("ops_off"))


@mark.claim("bottleneck.floor", cuts=["native", "ops_off"])
def test_ops_off_multiplies_perplexity(subject: Subject, expected: Expected) -> None:
    expected.check(subject.ratio("ops_off"))


@mark.claim("bottleneck.no_bypass")
def test_nothing_bypasses_the_record(subject: Subject, expected: Expected) -> None:
    expected.check(subject.bypass(), "with another text's record put in, the tokens still matter")


@mark.claim("bottleneck.causal")
def test_nothing_leaks_from_later_tokens(subject: Subject, expected: Expected) -> None:
    expected.check(subject.future_leak(), "changing later tokens changes earlier outputs")


@mark.claim("bottleneck.own_switch", optional=True)
def test_its_own_ops_off_switch_zeroes_bs(subject: Subject, expected: Expected) -> None:
    expected.check(subject.switch_gap(), "the model's switch does something other than zero Bs")
