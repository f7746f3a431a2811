"""Keeps every module of an earlier release importable at its old path."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

# Each old path, and the module that now does its job.
MOVED = {
    "cl33.audit.agreement": "cl33.audit.device_agreement",
    "cl33.audit.baseline": "cl33.report.gate",
    "cl33.audit.recorder": "cl33.audit.controller",
    "cl33.audit.render": "cl33.report.render",
    "cl33.audit.render.controls": "cl33.report.render.controls",
    "cl33.audit.render.markdown": "cl33.report.render.markdown",
    "cl33.audit.render.page": "cl33.report.render.page",
    "cl33.audit.render.plots": "cl33.report.render.plots",
    "cl33.audit.render.terminal": "cl33.report.render.terminal",
    "cl33.audit.render.words": "cl33.report.render.words",
    "cl33.audit.report": "cl33.report.schema",
    "cl33.bundle.bindings": "cl33.binding.bindings",
    "cl33.bundle.bundle": "cl33.runtime.bundle",
    "cl33.bundle.card": "cl33.bundle.probe_scores",
    "cl33.bundle.cutting": "cl33.bundle.slice_making",
    "cl33.bundle.describe": "cl33.runtime.sizes",
    "cl33.bundle.experiments": "cl33.runtime.experiments",
    "cl33.bundle.foreign": "cl33.binding.search",
    "cl33.bundle.foreign.activation": "cl33.binding.search.activation",
    "cl33.bundle.foreign.adapter": "cl33.binding.adapter",
    "cl33.bundle.foreign.binder": "cl33.binding.search.binder",
    "cl33.bundle.foreign.code": "cl33.witness.code",
    "cl33.bundle.foreign.construct": "cl33.binding.search.construct",
    "cl33.bundle.foreign.model": "cl33.binding.search.model",
    "cl33.bundle.foreign.printout": "cl33.witness.printout",
    "cl33.bundle.foreign.probe": "cl33.binding.search.probe",
    "cl33.bundle.foreign.readout": "cl33.binding.search.readout",
    "cl33.bundle.foreign.runner": "cl33.binding.search.runner",
    "cl33.bundle.foreign.scripts": "cl33.binding.search.scripts",
    "cl33.bundle.foreign.sites": "cl33.binding.search.sites",
    "cl33.bundle.foreign.stage": "cl33.binding.search.stage",
    "cl33.bundle.foreign.streams": "cl33.binding.search.streams",
    "cl33.bundle.foreign.switch": "cl33.binding.search.switch",
    "cl33.bundle.foreign.trace": "cl33.binding.search.trace",
    "cl33.bundle.foreign.witness": "cl33.witness.process",
    "cl33.bundle.freeze": "cl33.freezing.freeze",
    "cl33.bundle.passes": "cl33.runtime.passes",
    "cl33.bundle.recorded": "cl33.report.training_results",
    "cl33.bundle.subject": "cl33.runtime.subject",
    "cl33.bundle.sums": "cl33.runtime.sums",
    "cl33.bundle.template": "cl33.freezing.template",
    "cl33.bundle.weights": "cl33.runtime.weights",
    "cl33.bundle.witnesses": "cl33.runtime.second_witness",
    "cl33.measure.baselines": "cl33.measure.yardsticks",
    "cl33.measure.cuts": "cl33.measure.edits",
    "cl33.measure.summary": "cl33.measure.method",
    "cl33.train.comparison": "cl33.train.training_controls",
    "cl33.train.control": "cl33.train.probe_refit",
}


class MovedModules(MetaPathFinder, Loader):
    """An old path gives the new module itself, so patching either one changes both."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(MOVED[module.__name__])
