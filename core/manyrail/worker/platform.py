"""Opens a platform, with its options and the kernel plugins that extend it."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from manyrail import sdk
from manyrail.config.parsing import from_values, unknown_name_error
from manyrail.config.placement import Placement
from manyrail.discovery import Plugins
from manyrail.sdk.errors import ManyrailError, PlatformError, SettingsError
from manyrail.utils.cleanup import closing_on_error
from manyrail.worker.kernel_selector import Suppliers

T = TypeVar("T")


def open_platform(
    plugins: Plugins,
    entry: sdk.PlatformEntry,
    given_options: Mapping[str, Any],
    placement: Placement | None = None,
) -> tuple[sdk.Platform, Suppliers]:
    """Returns the platform, and the suppliers of its kernels."""
    options = _read_options(plugins, given_options)
    own_options = options[entry.name]
    if entry.place and placement and placement.local_world_size > 1:
        own_options = _call_plugin(
            entry.name, entry.place, own_options, placement.local_rank, placement.local_world_size
        )
    platform = _call_plugin(entry.name, entry.create, own_options)

    with closing_on_error(platform.close):
        # Kernel plugins are asked before the platform itself.
        kernel_sets = {
            plugin.name: _call_plugin(plugin.name, plugin.create, options[plugin.name])
            for plugin in plugins.kernels_for(entry.name)
        }
        kernel_sets[entry.name] = _call_plugin(entry.name, platform.kernels)
        return platform, Suppliers(kernel_sets)


def _call_plugin(name: str, function: Callable[..., T], *args: object) -> T:
    """Blames an unexpected error on the plugin, by name."""
    try:
        return function(*args)
    except ManyrailError:
        raise
    except Exception as error:
        raise PlatformError(f"{name} failed to start: {type(error).__name__}: {error}") from error


def _read_options(plugins: Plugins, given: Mapping[str, Any]) -> dict[str, Any]:
    """Each plugin's options, from `{"cpu": {"threads": 4}}` or `{"cpu.threads": 4}`."""
    types = {name: entry.options for name, entry in (plugins.platforms | plugins.kernels).items()}
    values: dict[str, dict[str, Any]] = {name: {} for name in types}
    for key, value in given.items():
        plugin, _, field = str(key).partition(".")
        if plugin not in types:
            raise unknown_name_error("plugin in platform_options:", plugin, types)
        if not field and not isinstance(value, Mapping):
            raise SettingsError(f"platform_options: write {plugin}.OPTION=VALUE")
        values[plugin] |= {field: value} if field else value
    return {name: from_values(types[name], values[name], f"{name}.") for name in types}
