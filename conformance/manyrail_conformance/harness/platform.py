"""Opens the platform that a run tests."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.metadata import EntryPoint, entry_points
from types import ModuleType

from manyrail import sdk
from manyrail.discovery import Plugins, discover, probe
from manyrail.engine.scheduling_plugins import SchedulingPlugins
from manyrail.sdk.hooks import ENTRY_POINT_GROUP
from manyrail.worker.platform import open_platform
from manyrail_conformance.harness.patches import PatchDetector


class PlatformUnderTest:
    """An open platform, with its options and the kernel plugins that extend it.

    Raises `PlatformError` if the platform, or one of `required_kernels`, cannot be used.
    If `plugin` is given, it is used in place of the installed plugins.
    """

    def __init__(
        self,
        name: str | None,
        options: Mapping[str, str] | None = None,
        required_kernels: Sequence[str] = (),
        plugin: ModuleType | None = None,
        emulate: bool = False,
        scheduler_cls: str | None = None,
        block_pool_cls: str | None = None,
    ) -> None:
        self.patch_detector = PatchDetector()  # before any plugin has had the chance to patch
        self._installed = [] if plugin else list(entry_points(group=ENTRY_POINT_GROUP))
        self.plugins = discover(self._installed)
        if plugin:
            self.plugins.register(plugin)
        if emulate:
            use_emulator(self.plugins, name)

        entry = self.plugins.choose_platform(name)
        for kernel_plugin in required_kernels:
            _require_kernel_plugin(self.plugins, entry.name, kernel_plugin)
        self.name = entry.name
        self.options = dict(options or {})
        self.emulate = emulate
        self.scheduling = SchedulingPlugins.find(
            self.plugins, entry.name, scheduler_cls, block_pool_cls
        )
        names = {
            "scheduler_cls": scheduler_cls or entry.scheduler_cls,
            "block_pool_cls": block_pool_cls or entry.block_pool_cls,
        }
        self.scheduling_settings = {setting: value for setting, value in names.items() if value}
        self.platform, self.suppliers = open_platform(self.plugins, entry, self.options)
        self.capabilities = self.platform.capabilities

    @property
    def kernel_plugins(self) -> list[str]:
        return [name for name in self.suppliers.sets if name != self.name]

    def entry_points(self) -> list[EntryPoint]:
        """The entry points that provide the platform and its kernel plugins."""
        in_use = []
        for entry_point in dict.fromkeys(self._installed):
            provided = discover([entry_point])
            if self.suppliers.sets.keys() & {*provided.platforms, *provided.kernels}:
                in_use.append(entry_point)
        return in_use


def use_emulator(plugins: Plugins, name: str | None) -> None:
    """Puts a platform's emulator in the place of the platform."""
    emulators = {entry.name: entry.emulate for entry in plugins.platforms.values() if entry.emulate}
    if name not in emulators:
        known = ", ".join(emulators) or "none"
        raise sdk.PlatformError(f"--emulate needs a --platform that has an emulator: {known}")
    usable = sdk.Probe(True, "emulated")
    plugins.platforms[name] = replace(
        plugins.platforms[name], probe=lambda: usable, create=emulators[name]
    )


def _require_kernel_plugin(plugins: Plugins, platform: str, name: str) -> None:
    entry = plugins.kernels.get(name)
    if entry is None or entry.platform != platform:
        names = [other.name for other in plugins.kernels.values() if other.platform == platform]
        known = ", ".join(names) or "none"
        failures = "".join(
            f"; {plugin} failed to load: {reason}" for plugin, reason in plugins.failures.items()
        )
        raise sdk.PlatformError(
            f"{platform} has no kernel plugin {name!r} (found: {known}){failures}"
        )
    probed = probe(entry)
    if not probed.usable:
        raise sdk.PlatformError(f"the {name} kernels are not usable: {probed.reason}")
