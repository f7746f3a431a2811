import shutil
import sys

import pytest
import torch

from cl33.api import AuditError, Unsupported
from cl33.oplm.record import shuffled_order
from cl33.studies.experiments import reversal
from tests.foreign.stand_ins import edited, scripts_figures, subjects
from tests.support import PROBE, audit, checkpoint_of, rehash, rewrite

STYLES = ["research", "terse", "blind_a", "blind_b"]
# These have both memories, and about as much code as the published release.
FULL_SIZE = ["blind_c", "blind_f"]
SCRIPTS = ["repro_bottleneck.py", "repro_reverse_readout.py"]


def figures(folder, opened=None):
    frozen, heldout = opened or subjects(folder)
    return [frozen.score().perplexity, frozen.ratio("ops_off"), heldout.decode().ce_bits]


@pytest.fixture(scope="module")
def sound(release):
    return figures(release("research"))


@pytest.mark.parametrize("style", [*STYLES, *FULL_SIZE])
def test_a_stand_in_binds_with_no_adapter_and_matches_its_own_scripts(release, style):
    before = sorted(release(style).rglob("*"))
    frozen, heldout = subjects(release(style))
    theirs = scripts_figures(frozen) | scripts_figures(heldout)
    assert frozen.score().perplexity == pytest.approx(theirs["native_ppl"], rel=1e-4)
    assert frozen.score("ops_off").perplexity == pytest.approx(theirs["ops_off_ppl"], rel=1e-4)
    for source in heldout.slice.source_names:
        assert heldout.decode().of_source(source).top1 == pytest.approx(theirs[source], abs=1e-4)
    assert heldout.decode().ce_bits == pytest.approx(theirs["ce_bits"], abs=1e-4)
    assert "our losses equal the script's" in frozen.weights.evidence[2]
    assert frozen.bypass() == 0 and not frozen.passes.notes
    assert all(frozen.ratio(cut) != 1 for cut in ("scan_pinned", "scan_shuffled", "eta_off"))
    assert reversal(frozen).drift("1") < 1e-3
    assert sorted(release(style).rglob("*")) == before and "model_v2" not in sys.modules


def test_a_model_that_is_only_functions_of_a_dict_of_tensors_binds(release):
    frozen, heldout = subjects(release("functional"))
    assert frozen.ratio("ops_off") == pytest.approx(scripts_figures(frozen)["ratio"], rel=1e-4)
    assert frozen.bypass() == heldout.probe_side_channel() == 0


@pytest.mark.parametrize("style", STYLES)
def test_without_its_bottleneck_script_the_class_is_found_by_search(release, style, tmp_path):
    folder = shutil.copytree(release(style), tmp_path / style)
    for script in SCRIPTS:
        (folder / script).unlink()
    rehash(folder)
    found, truth = subjects(folder)[0], subjects(release(style))[0]
    assert found.ratio("ops_off") == truth.ratio("ops_off")
    assert "loads it strictly" in found.weights.evidence[0]
    assert "no script confirms" in found.weights.evidence[1]


@pytest.mark.parametrize(
    ("cut", "old", "new"),
    [
        ("scan_pinned", "self.scan(rotor(Bs))", "self.scan(rotor(0 * Bs))"),
        ("scan_shuffled", "rotor(Bs))", f"rotor(Bs)[:, {shuffled_order(32).tolist()}])"),
        ("eta_off", "o = self.eta_attention(q, k, s)", "o = 0 * s"),
    ],
)
def test_an_inner_cut_is_what_editing_the_source_gives(foreign, cut, old, new):
    subject = subjects(foreign)[0]
    ours = subject.score(cut).perplexity
    rewrite(foreign / "model_v2.py", old, new)
    rehash(foreign)
    assert ours == pytest.approx(scripts_figures(subjects(foreign)[0])["native_ppl"], rel=1e-5)


HEADS = "(self.head_s, self.head_q, self.head_k))"
CAPTURE = "[B.flatten(2) for B in model.emit_operators(ids)], -1)"
RESTYLINGS = {
    "streams made in another order": (
        "return tuple(self._bound(head(x)) for head in " + HEADS,
        "k, q, s = (self._bound(h(x)) for h in (self.head_k, self.head_q, self.head_s))\n"
        "        return s, q, k",
    ),
    "scaled and unscaled inside the readout": (
        "act(rotor(Bq), s), act(rotor(Bk), s)",
        "act(rotor(Bq * 2 / 2), s), act(rotor(Bk.clone().mul_(1.0)), s)",
    ),
    "one exponential for all three": (
        "s = self.scan(rotor(Bs))\n        q, k = act(rotor(Bq), s), act(rotor(Bk), s)",
        "Rs, Rq, Rk = rotor(torch.stack([Bs, Bq, Bk]))\n        s = self.scan(Rs)\n"
        "        q, k = act(Rq, s), act(Rk, s)",
    ),
    "attention in a loop": (
        'return torch.einsum("bntu,buni->btni", w, v)',
        'return torch.stack([torch.einsum("bnu,buni->bni", row, v) for row in w.unbind(2)], 1)',
    ),
    "inference mode and compilation": (
        "    def forward(self, idx",
        "    @torch.inference_mode()\n    @torch.compile\n    def forward(self, idx",
    ),
    "a head that is more than a matrix": (
        "self.lm_head(self.assemble(Bs, Bq, Bk))",
        "self.lm_head(self.assemble(Bs, Bq, Bk) / 2) * 2",
    ),
    "it prints and turns TF32 on, by both kinds of flag": (
        "TOWER_DIM =",
        "print('hello')\ntorch.set_float32_matmul_precision('high')\n"
        "torch.backends.cudnn.fp32_precision = 'tf32'\nTOWER_DIM =",
    ),
    "two streams' rotors with rows, blocks and time on one axis": (
        "s = self.scan(rotor(Bs))",
        "flat = rotor(torch.cat([Bs, Bq], 2).transpose(1, 2).flatten(0, 2))\n"
        "        s = self.scan(flat.view(len(Bs), -1, Bs.size(1), 6, 6).transpose(1, 2)[:, :, :2])",
    ),
}


@pytest.mark.parametrize("restyling", RESTYLINGS)
def test_the_same_model_written_otherwise_gives_the_same_figures(foreign, sound, restyling):
    rewrite(foreign / "model_v2.py", *RESTYLINGS[restyling])
    rehash(foreign)
    subject, _ = opened = subjects(foreign)
    assert figures(foreign, opened) == pytest.approx(sound, rel=1e-4)
    assert subject.bypass() == 0 and subject.ratio("eta_off") != 1 != subject.ratio("scan_pinned")
    assert torch.get_float32_matmul_precision() == "highest"


def test_the_probe_gets_the_record_in_the_order_that_the_script_captures(foreign, sound):
    rewrite(foreign / SCRIPTS[1], CAPTURE, "model.emit_operators(ids), -1).flatten(2)")
    with checkpoint_of(foreign / PROBE) as saved:
        weight = saved["probe_state"]["fc1.weight"]
        saved["probe_state"]["fc1.weight"] = (
            weight.unflatten(1, (3, 2, 15)).transpose(1, 2).flatten(1)
        )
    rehash(foreign)
    assert figures(foreign) == pytest.approx(sound, rel=1e-5)


def test_the_activation_is_the_codes_even_where_another_scores_better(foreign, sound):
    rewrite(foreign / SCRIPTS[1], "F.gelu", "torch.sigmoid")
    rehash(foreign)
    assert figures(foreign)[2] > sound[2] + 0.5


def test_with_no_script_the_activation_must_be_in_the_metadata(foreign, sound):
    (foreign / SCRIPTS[1]).unlink()
    rehash(foreign)
    with pytest.raises(AuditError, match=r"ambiguous.*activation.*docs/adapters.md"):
        figures(foreign)
    with checkpoint_of(foreign / PROBE) as saved:
        saved["activation"] = "GELU"
    rehash(foreign)
    assert figures(foreign) == pytest.approx(sound)
    with checkpoint_of(foreign / PROBE) as saved:
        saved["input_mean"] = torch.zeros(90)
    rehash(foreign)
    with pytest.raises(AuditError, match="further tensors"):
        figures(foreign)


def test_streams_that_only_the_script_tells_apart_are_not_guessed_without_it(foreign):
    rewrite(foreign / "model_v2.py", "act(rotor(Bq), s), act", "self.scan(rotor(Bq)), act")
    rehash(foreign)
    subject = subjects(foreign)[0]
    assert subject.ratio("ops_off") == pytest.approx(scripts_figures(subject)["ratio"], rel=1e-4)
    (foreign / SCRIPTS[0]).unlink()
    rehash(foreign)
    with pytest.raises(AuditError, match=r"ambiguous.*(model_v2.py.*){3}docs/adapters.md"):
        figures(foreign)


def test_two_classes_that_behave_differently_are_not_guessed_between(foreign):
    (foreign / SCRIPTS[0]).unlink()
    with (foreign / "model_v2.py").open("a") as file:
        file.write(
            "class V3(OpLMv2):\n    def _bound(self, x):\n        return super()._bound(2 * x)\n"
        )
    rehash(foreign)
    with pytest.raises(AuditError, match=r"ambiguous: several classes.*OpLMv2, V3"):
        figures(foreign)


def test_a_scan_with_a_second_way_out_is_cut_at_both(foreign):
    rewrite(
        foreign / "model_v2.py",
        "return torch.stack(states, 1)",
        "self.late = torch.stack([s.sum(-1, True) for s in states], 1)\n"
        "        return torch.stack(states, 1)",
    )
    rewrite(foreign / "model_v2.py", "tower = [scalar,", "tower = [scalar + self.late,")
    rehash(foreign)
    ours = subjects(foreign)[0].score("scan_pinned").perplexity
    rewrite(foreign / "model_v2.py", "self.scan(rotor(Bs))", "self.scan(rotor(0 * Bs))")
    rehash(foreign)
    assert ours == pytest.approx(scripts_figures(subjects(foreign)[0])["native_ppl"], rel=1e-5)


def test_eta_off_is_whole_when_a_memory_comes_first_and_long_rows_go_in_chunks(foreign):
    attention = "        o = self.eta_attention(q, k, s)\n"
    rewrite(foreign / "model_v2.py", attention, attention + "        o = o + early\n")
    rewrite(
        foreign / "model_v2.py", attention, "        early = self.memory(q, k, s)\n" + attention
    )
    rewrite(
        foreign / "model_v2.py",
        'return torch.einsum("bntu,buni->btni", w, v)',
        'return torch.cat([torch.einsum("bntu,buni->btni", c, v) for c in w.split(30, 2)], 1)\n\n'
        "    def memory(self, q, k, v):\n        return 0.1 * q * (k * v).cumsum(1)",
    )
    rehash(foreign)
    ours = subjects(foreign)[0].score("eta_off").perplexity
    rewrite(foreign / "model_v2.py", attention, "        o = 0 * s\n")
    rehash(foreign)
    assert ours == pytest.approx(scripts_figures(subjects(foreign)[0])["native_ppl"], rel=1e-5)


@pytest.mark.parametrize(
    ("cut", "old", "new"),
    [
        (
            "eta_off",
            "q, k, s)\n        if self.w",
            "q, k, s) + 0.1 * q * (k * s).cumsum(1)\n        if self.w",
        ),
        (
            "eta_off",
            "w, v)",
            'w, v) + torch.einsum("bntu,buni->btni", (9 * w).softmax(-1).tril(), v)',
        ),
        ("scan_pinned", "[scalar, s,", "[scalar, s + self.scan(rotor(Bs / 2)),"),
    ],
)
def test_a_cut_that_would_leave_a_second_branch_on_is_skipped(foreign, cut, old, new):
    with pytest.raises(Unsupported, match="whole and alone"):
        edited(foreign, ("model_v2.py", old, new))[0].score(cut)


def test_with_no_script_a_file_that_cannot_be_imported_is_an_error(foreign):
    (foreign / SCRIPTS[0]).unlink()
    (foreign / "wrapper.py").write_text("import absent\nclass Wrapper: pass\n")
    with pytest.raises(AuditError, match=r"wrapper\.py: cannot be imported"):
        edited(foreign)[0].score()


def test_untrusted_code_is_never_run(foreign, tmp_path):
    ran = tmp_path / "ran"
    for name in ("model_v2.py", "conftest.py", *SCRIPTS):
        (foreign / name).write_text(f"open({str(ran)!r}, 'w')\nclass A: pass\n")
    rehash(foreign)
    result = audit(foreign, "--ledger=published", "--witness", "-k", "not wikitext")
    assert "--trust-code" in result.rows["chat-frozen"]["detail"] and not ran.exists()


def test_a_file_that_the_manifest_does_not_cover_cannot_be_imported(foreign, tmp_path):
    rewrite(foreign / "model_v2.py", "import torch\n", "import torch\nimport extra\n")
    rehash(foreign)
    (foreign / "extra.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(AuditError, match="No module named 'extra'"):
        figures(foreign)
    assert not (tmp_path / "ran").exists()
