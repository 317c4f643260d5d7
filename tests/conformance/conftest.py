import importlib
import json
import sys
import textwrap
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from manyrail_conformance.cli import app

ENTRY_MODULE = """
from manyrail import sdk

MANYRAIL_CONTRACT = 1


def create(_options):
    import torch

    from acme import kernels

    class Acme(sdk.Platform):
        device = torch.device("cpu")
        capabilities = getattr(kernels, "CAPABILITIES", sdk.Capabilities(dtypes=("float32",)))

        def describe(self):
            return "Acme <b>[/bold]|One"

        def kernels(self):
            return sdk.KernelSet(kernels.KERNELS)

    return Acme()


@sdk.hookimpl
def manyrail_platforms():
    return [sdk.PlatformEntry(name="acme", probe=lambda: PROBE, create=create)]


@sdk.hookimpl
def manyrail_kernels():
    extra = lambda _: create(None).kernels()
    return [sdk.KernelEntry(name="extra", platform="cpu", probe=lambda: PROBE, create=extra)]


PROBE = sdk.Probe(True, "found")
"""


@pytest.fixture
def conformance(tmp_path):
    """Runs the command. Gives its exit code, its output or error, and its JSON report if any."""

    def run(*arguments):
        path = tmp_path / "report.json"
        path.unlink(missing_ok=True)
        also = [] if arguments[0] in ("matrix", "--self-test") else ["--json", path]
        result = CliRunner().invoke(app, [*map(str, [*arguments, *also])])
        error = "" if isinstance(result.exception, SystemExit | None) else str(result.exception)
        report = json.loads(path.read_text()) if path.exists() else None
        cases = {case["id"]: case for case in report["cases"]} if report else {}
        return SimpleNamespace(
            code=result.exit_code, output=result.stdout, error=error, report=report, cases=cases
        )

    return run


@pytest.fixture
def only_cases(monkeypatch):
    def use(*cases):
        monkeypatch.setattr("manyrail_conformance.runner.suite.all_cases", lambda _: list(cases))

    return use


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a plugin that provides the given kernels, as `acme` and as `extra` for `cpu`."""

    def install_plugin(kernels="KERNELS = []", entry=""):
        site = tmp_path / "site"
        files = {
            "acme/__init__.py": ENTRY_MODULE + entry,
            "acme/kernels.py": "from manyrail import sdk\n" + textwrap.dedent(kernels),
            "acme-1.2.dist-info/METADATA": "Metadata-Version: 2.1\nName: acme\nVersion: 1.2\n",
            "acme-1.2.dist-info/entry_points.txt": "[manyrail]\nacme = acme\n",
        }
        for name, text in files.items():
            (site / name).parent.mkdir(parents=True, exist_ok=True)
            (site / name).write_text(text)
        monkeypatch.syspath_prepend(site)
        importlib.invalidate_caches()

    yield install_plugin
    for name in ("acme", "acme.kernels"):
        sys.modules.pop(name, None)


@pytest.fixture
def faulty(install):
    """Its SiLU is right, its ReLU is wrong, it declines one GELU and hands the other on."""
    install(
        """
        import torch

        class Activation(sdk.Activation):
            def __init__(self, context, kind, gated):
                if kind == "gelu" or gated:
                    raise sdk.Unsupported("no <i>erf</i> here")
                self.kind, self.other = kind, context.fallback(sdk.Activation, kind, gated)

            def __call__(self, x):
                if self.kind == "gelu_tanh":
                    return self.other(x)
                return x * torch.sigmoid(x) if self.kind == "silu" else x.abs()

        KERNELS = [Activation]
        """
    )
