"""What a claim's test may ask for. Each checkpoint and slice is loaded once, by the bundle."""

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, nullcontext, suppress
from functools import cache
from typing import TYPE_CHECKING

import pytest

from cl33.audit.assertions import RUNNING, Expected
from cl33.audit.cases import Case
from cl33.audit.collection import is_ours, item_case, pass_key
from cl33.audit.state import STATE
from cl33.bundle.hub_model import MATCHED_PEER, download_command
from cl33.bundle.slices import Slice
from cl33.errors import AuditError, Unsupported
from cl33.memo import uncached
from cl33.report.schema import Passage
from cl33.runtime.bundle import Bundle

if TYPE_CHECKING:
    from cl33.foreign.cross_check import Witness
    from cl33.measure.decoding import Decoding
    from cl33.runtime.subject import Subject

_EXPECTED = pytest.StashKey[Expected]()
PASSAGE_TOKENS = 192


def expected_by(item: pytest.Item) -> Expected:
    if not (case := item_case(item)):
        raise AuditError(f"{item.name}: it takes a claim's fixture, so it needs @claim")
    return item.stash.setdefault(_EXPECTED, Expected(case))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    """In a user's test of the bundle each call measures, in its fixtures of any scope too."""
    sees_the_bundle = item_case(item) or "bundle" in getattr(item, "fixturenames", ())
    with uncached() if sees_the_bundle and not is_ours(item.path) else nullcontext():
        return (yield)


@pytest.fixture(scope="session")
def bundle(pytestconfig: pytest.Config) -> Bundle:
    return pytestconfig.stash[STATE].bundle


@pytest.fixture(autouse=True)
def claim_case(request: pytest.FixtureRequest) -> Iterator[Case | None]:
    """The ledger's entry and the device. A test that is no claim has neither."""
    if not item_case(request.node):
        yield None
        return
    expected = expected_by(request.node)
    case, bundle = expected.case, request.config.stash[STATE].bundle
    with ExitStack() as stack:
        stack.callback(RUNNING.reset, RUNNING.set(expected))
        if checkpoint := case.entry.checkpoint:  # Cases come grouped, so one model is enough.
            bundle.unload_all_but(checkpoint, case.device)
        if not is_ours(request.path):
            stack.callback(bundle.unload_all_but, checkpoint, case.device)
            if checkpoint:
                from cl33.audit.guard import unchanged

                stack.enter_context(unchanged(bundle.subject(checkpoint, device=case.device)))
        yield case


@pytest.fixture
def expected(request: pytest.FixtureRequest, claim_case: Case) -> Expected:
    """What the ledger's entry expects."""
    return expected_by(request.node)


@pytest.fixture
def rows(bundle: Bundle, claim_case: Case) -> Slice:
    """The entry's slice."""
    if claim_case.entry.slice is None:
        raise AuditError(f"rows.{claim_case.key}: {claim_case.entry.claim} needs a slice")
    return bundle.slice(claim_case.entry.slice)


@pytest.fixture
def subject(request: pytest.FixtureRequest, bundle: Bundle, claim_case: Case) -> "Subject":
    """The entry's checkpoint on the item's device, looking at the entry's slice."""
    entry, device = claim_case.entry, claim_case.device
    if entry.checkpoint is None:
        raise AuditError(f"rows.{claim_case.key}: {entry.claim} needs a checkpoint")
    found = bundle.subject(entry.checkpoint, entry.slice, device)
    if entry.slice:
        if is_ours(request.path):
            found.plan(*request.config.stash[STATE].planned.pop(pass_key(claim_case), ()))
        if bundle.ledger.slices[entry.slice].wikitext and found.route().is_authors_protocol:
            expected_by(request.node).hold_to_the_authors_protocol()
    return found


@pytest.fixture
def decoding(request: pytest.FixtureRequest, subject: "Subject") -> "Decoding":
    """The probe's reading of the entry's slice. The start of its first row goes into the report."""
    from cl33.runtime.vocabulary import require_gpt2

    found = subject.decode()
    if not is_ours(request.path):
        return found
    request.config.stash[STATE].passage = passage = Passage(
        source=next(iter(subject.slice.source_names), subject.slice.name),
        ids=found.ids[0, :PASSAGE_TOKENS].tolist(),
        predictions=found.predictions[0, :PASSAGE_TOKENS].tolist(),
    )
    if (tokenizer := subject.tokenizer) is not None:
        from cl33.text.tokenizer import spell_in_text

        tokens = sorted({*passage.ids, *passage.predictions})
        passage.spellings = {token: spell_in_text(token, tokenizer) for token in tokens}
    else:  # An audit needs no network, so GPT-2's tokenizer is fetched only for a page.
        with suppress(Unsupported):
            require_gpt2(subject.passes)
            passage.is_gpt2 = True
    return found


@pytest.fixture
def slow_control(pytestconfig: pytest.Config, claim_case: Case) -> None:
    """A control that downloads or trains asks for this, and then runs only on request."""
    if not pytestconfig.option.slow_controls:
        raise Unsupported("it downloads or trains; pass --slow-controls")


@pytest.fixture(scope="session")
def hub_subject(bundle: Bundle) -> Callable[[str, str], "Subject"]:
    """Opens a plain model from the Hub, given its name and a device."""
    from cl33.runtime.subject import Subject

    return cache(lambda name, device: Subject.open(name, None, device, bundle.settings))


@pytest.fixture
def peer(
    pytestconfig: pytest.Config, hub_subject: Callable[[str, str], "Subject"], claim_case: Case
) -> Iterator["Subject"]:
    """The model to compare bits per byte with. It is let go after each test; its sums are kept."""
    option = pytestconfig.option
    if not (option.bits_per_byte or option.peer):
        raise Unsupported("it downloads a peer model; pass --bits-per-byte")
    found = hub_subject(option.peer or MATCHED_PEER, claim_case.device)
    try:
        _ = found.model, found.tokenizer
    except AuditError as error:
        cure = f"get it with `{download_command(found.weights.name)}`, or name another with --peer"
        raise Unsupported(f"{error}; {cure}") from error
    yield found
    found.weights.unload()


@pytest.fixture
def witness(pytestconfig: pytest.Config, subject: "Subject") -> "Witness":
    """The release's own scripts: run on request, or when we cannot bind the model ourselves."""
    from cl33.foreign.cross_check import Witness

    return Witness(subject, wanted=pytestconfig.option.witness)
