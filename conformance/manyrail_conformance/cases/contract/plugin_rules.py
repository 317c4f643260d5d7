"""Checks that a plugin imports only the SDK and patches nothing, so that no release breaks it."""

import ast
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from manyrail import sdk
from manyrail_conformance.cases.engine.tiny_model import ModelVariant, TinyModel, generate
from manyrail_conformance.harness.assertions import NotDeclared, expect
from manyrail_conformance.harness.case import Case
from manyrail_conformance.harness.context import CaseContext
from manyrail_conformance.harness.platform import PlatformUnderTest

_OUR_PACKAGES = ("manyrail", "manyrail_conformance")
_TORCH_WAS_IMPORTED = 3  # the script's exit code
_IMPORT_SCRIPT = f"""
import sys
__import__(sys.argv[1])
sys.exit({_TORCH_WAS_IMPORTED} if "torch" in sys.modules else 0)
"""


def cases(_capabilities: sdk.Capabilities) -> Iterator[Case]:
    yield Case("contract/imports", _imports, mandatory=True)
    yield Case("contract/light_entry", _light_entry, mandatory=True)
    yield Case("contract/unpatched/core", _core_is_unpatched, mandatory=True)
    # A library that the plugin cannot change may patch torch. The report must then say so.
    yield Case("contract/unpatched/torch", _torch_is_unpatched)


def _imports(ctx: CaseContext) -> None:
    """The plugin's packages import nothing from Manyrail but `manyrail.sdk`."""
    sources = sorted(_plugin_sources(ctx.under_test))
    expect(sources, "the plugin's source was not found")
    violations = []
    for path in sources:
        for line, name in _imported_names(path):
            if not _may_import(ctx.under_test.name, name):
                violations.append(f"{path}:{line} imports {name}")
    expect(not violations, "; ".join(violations))


def _may_import(platform_name: str, module: str) -> bool:
    if platform_name == "reference" and module.startswith("manyrail.reference."):
        return True  # its own code
    parts = module.split(".")
    return parts[0] != "manyrail" or parts[:2] == ["manyrail", "sdk"]


def _plugin_sources(under_test: PlatformUnderTest) -> set[Path]:
    """The files of the top-level packages that its entry points, platform and kernels are from."""
    module_names = {entry_point.module for entry_point in under_test.entry_points()}
    module_names.add(type(under_test.platform).__module__)
    chosen = (under_test.scheduling.scheduler, under_test.scheduling.block_pool)
    module_names |= {cls.__module__ for cls in chosen if cls}
    for kernel_set in under_test.suppliers.sets.values():
        module_names |= {kernel.__module__ for kernel in kernel_set.kernels}

    sources: set[Path] = set()
    for name in module_names:
        package = name.partition(".")[0]
        if package in sys.stdlib_module_names:
            continue
        # In our own packages only that one module is the plugin's.
        module = sys.modules[name if package in _OUR_PACKAGES else package]
        for folder in getattr(module, "__path__", []):
            sources.update(_shipped_files(Path(folder)))
        file = getattr(module, "__file__", None)
        if file and file.endswith(".py"):
            sources.add(Path(file))
    return sources


def _shipped_files(package: Path) -> Iterator[Path]:
    """A package's source files, without its tests, which may import anything."""
    for path in package.rglob("*.py"):
        if not any(part.startswith(("test_", "tests")) for part in path.relative_to(package).parts):
            yield path


def _imported_names(path: Path) -> Iterator[tuple[int, str]]:
    """The line and the name of each import, also of one by `import_module` with a literal."""
    for node in ast.walk(ast.parse(path.read_bytes(), path)):
        match node:
            case ast.Import(names=names):
                yield from ((node.lineno, alias.name) for alias in names)
            case ast.ImportFrom(module=module, names=names, level=0):
                yield from ((node.lineno, f"{module}.{alias.name}") for alias in names)
            case ast.Call(func=called, args=[ast.Constant(value=str(name)), *_]):
                if ast.unparse(called).endswith(("import_module", "__import__")):
                    yield node.lineno, name


def _light_entry(ctx: CaseContext) -> None:
    """The entry module, which every command imports, does not import torch."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    entry_points = ctx.under_test.entry_points()
    if not entry_points:
        raise NotDeclared("the plugin was not loaded through an entry point")
    for entry_point in entry_points:
        module = entry_point.module
        command = [sys.executable, "-c", _IMPORT_SCRIPT, module]
        child = subprocess.run(command, env=environment, capture_output=True, text=True)
        expect(child.returncode != _TORCH_WAS_IMPORTED, f"importing {module} imports torch")
        expect(child.returncode == 0, f"{module} cannot be imported alone: {child.stderr}")


def _run_an_engine(ctx: CaseContext) -> None:
    """Builds and calls the kernels, since a plugin may apply a patch only then."""
    variant = ModelVariant("qwen3", ctx.capabilities.dtypes[0])
    with TinyModel.temporary(ctx, variant) as model, model.engine() as core:
        generate(core, model.make_requests([3, 2], max_tokens=2))


def _core_is_unpatched(ctx: CaseContext) -> None:
    """Nothing in Manyrail has been replaced or added to, even after an engine has run."""
    _run_an_engine(ctx)
    patched = ctx.under_test.patch_detector.patched_in_core()
    expect(not patched, f"patched: {', '.join(patched)}")


def _torch_is_unpatched(ctx: CaseContext) -> None:
    """No function of torch has been replaced. Registering a device is allowed."""
    _run_an_engine(ctx)
    patched = ctx.under_test.patch_detector.patched_in_torch()
    expect(not patched, f"patched: {', '.join(patched)}")
