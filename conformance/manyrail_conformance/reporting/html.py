"""Renders a report as one HTML page, which needs no other file and runs no script."""

from jinja2 import Environment, StrictUndefined

from manyrail_conformance.report import OUTCOMES, Report, format_margin, format_size
from manyrail_conformance.timings import COLUMNS, LEGEND

_STYLE = """
:root { color-scheme: light dark; --line: #8884; --faint: #777; --passed: #1a7f37;
  --failed: #cf222e; --fallback: #9a6700; --unsupported: #6e7781; --waived: #8250df; }
@media (prefers-color-scheme: dark) { :root { --faint: #aaa; --passed: #56d364; --failed: #ff7b72;
  --fallback: #e3b341; --unsupported: #9aa4af; --waived: #d2a8ff; } }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 68rem; margin: 2rem auto; padding: 0 1rem; }
h1 { margin-bottom: 0; } h1, dd, .failure, td.long { overflow-wrap: anywhere; }
h2 { font-size: 1.15rem; margin: 2rem 0 .5rem; }
.faint, dt, th { color: var(--faint); } p { margin: .25rem 0; }
.counts { display: flex; flex-wrap: wrap; gap: .75rem; margin: 1.25rem 0; }
.counts div { flex: 1; border: 1px solid var(--line); border-radius: 6px; padding: .5rem 1rem; }
.counts b { display: block; font-size: 1.6rem; }
.passed { color: var(--passed); } .failed { color: var(--failed); }
.waived { color: var(--waived); }
.fallback { color: var(--fallback); } .unsupported { color: var(--unsupported); }
.scroll { overflow-x: auto; } table { border-collapse: collapse; width: 100%; }
th, td { text-align: left; padding: .25rem .6rem; border-bottom: 1px solid var(--line); }
th { font-weight: 500; } td { vertical-align: top; } td.long { min-width: 16rem; }
.number { text-align: right; font-variant-numeric: tabular-nums; white-space: nowrap; }
.failure { border-left: 3px solid var(--line); padding-left: .9rem; margin: 1rem 0; }
pre { background: #8882; padding: .5rem .75rem; border-radius: 6px; white-space: pre-wrap; }
pre, code { font-size: 13px; } summary { cursor: pointer; padding: .25rem 0; }
dl { display: grid; grid-template-columns: auto 1fr; gap: .1rem 1.5rem; } dd { margin: 0; }
"""

_TEMPLATE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{{ report.title }}: Manyrail conformance</title>
<style>{{ style | safe }}</style>
<h1>{{ report.title }}
  {% if report.summary.failed %}<span class="failed">fails</span>
  {% else %}<span class="passed">passes</span>{% endif %}
</h1>
<p class="faint">Manyrail conformance, {{ report.scope }} run · {{ report.device }} ·
  <b>{{ report.ran_on }}</b> · {{ report.created }}</p>
<div class="counts">
  {% for outcome, count in report.summary.items() %}
  <div class="{{ outcome if count else 'faint' }}"><b>{{ count }}</b> {{ outcome }}</div>
  {% endfor %}
</div>

<h2>By op</h2>
<div class="scroll"><table>
  <tr><th>Op or level<th>Supplier
    {% for outcome in outcomes %}<th class="number">{{ outcome | capitalize }}{% endfor %}
    <th class="number">Least margin{% if timed %}<th class="number">Speed over reference{% endif %}
  {% for group in groups %}
  <tr><td>{{ group.name }}<td>{{ group.suppliers }}
    {% for outcome, count in group.counts.items() %}
    <td class="number {{ outcome }}">{{ count or "" }}
    {% endfor %}
    <td class="number">{{ group.min_margin | margin }}
    {% if timed %}<td class="number">{{ group.speedup | number("{:.2f}x") }}{% endif %}
  {% endfor %}
</table></div>
<p class="faint">The margin is the share of the allowed error that was not used.</p>

{% if proved or unreached_limits %}
<h2>Largest sizes proved</h2>
<div class="scroll"><table>
  <tr><th>Axis<th class="number">Largest<th>By op
  {% for each in proved %}
  <tr><td>{{ each.axis }}<td class="number">{{ each.largest | size }}
    <td class="long">{{ each.describe_ops() }}
  {% endfor %}
</table></div>
<p class="faint">A size counts if it passed without a fallback, and is below every failure.</p>
{% for limit in unreached_limits %}
<p><span class="fallback">Unproved:</span> {{ limit | string }}</p>
{% endfor %}
{% endif %}

{% if report.perf %}
<h2>Speed at real shapes</h2>
<p>Measured: {{ report.perf.peaks | string }}</p>
{% if report.perf.write_next() %}<p><b>Write next:</b> {{ report.perf.write_next() }}</p>{% endif %}
{% for reason in report.perf.fallbacks() %}
<p><span class="fallback">Fallback:</span> {{ reason }}</p>
{% endfor %}
<p class="faint">{{ speed_legend }}</p>
{% for heading, timings in report.perf.by_step().items() %}
<details{{ " open" if loop.first }}>
<summary>{{ heading }}</summary>
<div class="scroll"><table>
  <tr>{% for column in speed_columns %}
    <th class="{{ 'number' if loop.index > 3 }}">{{ column }}
    {% endfor %}
  {% for timing in timings %}
  <tr class="{{ 'fallback' if timing.fallback }}">
    {% for cell in timing.cells() %}
    <td class="{{ 'number' if loop.index > 3 }}">{{ cell }}
    {% endfor %}
  {% endfor %}
</table></div>
</details>
{% endfor %}
{% endif %}

{% for outcome in ("failed", "waived") if report.summary[outcome] %}
<h2>{{ outcome | capitalize }}</h2>
{% for case in report.cases if case.outcome == outcome %}
<div class="failure">
  <b class="{{ outcome }}">{{ case.id }}</b>
  <p class="faint">{{ case.about }}</p>
  <p>{{ case.detail }}</p>
  {% if case.traceback %}
  <details><summary>Traceback</summary><pre>{{ case.traceback }}</pre></details>
  {% endif %}
  <pre>{{ case.repeat }}</pre>
</div>
{% endfor %}
{% endfor %}

<h2>Every case</h2>
{% for group in groups %}
<details>
<summary>{{ group.name }} <span class="faint">({{ group.results | length }})</span></summary>
<div class="scroll"><table>
  <tr><th>Case<th>Outcome<th class="number">Error<th class="number">Allowed<th class="number">Margin
    {% if timed %}<th class="number">Time, ms<th class="number">Reference, ms{% endif %}
  {% for case in group.results %}
  <tr><td class="long"><code title="{{ case.about }}">{{ case.id }}</code>
    {% if case.detail %}<div class="faint">{{ case.detail }}</div>{% endif %}
    <td class="{{ case.outcome }}">{{ case.outcome }}
    <td class="number">{{ case.error | number("{:.1e}") }}
    <td class="number">{{ case.allowed | number("{:.1e}") }}
    <td class="number">{{ case.margin | margin }}
    {% if timed %}
    <td class="number">{{ case.kernel_seconds | number("{:.3f}", 1000) }}
    <td class="number">{{ case.reference_seconds | number("{:.3f}", 1000) }}
    {% endif %}
  {% endfor %}
</table></div>
</details>
{% endfor %}

{% for heading, entries in sections.items() %}
<h2>{{ heading }}</h2>
<dl>{% for key, value in entries.items() %}<dt>{{ key }}<dd>{{ value | value }}{% endfor %}</dl>
{% endfor %}
</html>
"""


def render_html(report: Report) -> str:
    environment = Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=StrictUndefined
    )
    environment.filters |= {
        "margin": format_margin,
        "number": _format_number,
        "size": format_size,
        "value": _format_value,
    }
    groups = report.groups()
    return environment.from_string(_TEMPLATE).render(
        report=report,
        groups=groups,
        proved=report.proved(),
        unreached_limits=report.unreached_limits(),
        outcomes=OUTCOMES,
        timed=any(group.speedup for group in groups),
        speed_columns=COLUMNS,
        speed_legend=LEGEND,
        style=_STYLE,
        sections={
            "Versions and settings": {**report.versions, **report.options, "seed": report.seed},
            "Declared capabilities": report.capabilities,
        },
    )


def _format_number(value: float | None, template: str, factor: float = 1) -> str:
    return "" if value is None else template.format(value * factor)


def _format_value(value: object) -> str:
    if isinstance(value, dict):
        value = [f"{key}={each}" for key, each in value.items()]
    if isinstance(value, list | tuple):
        return ", ".join(map(str, value)) or "none"
    return "any" if value is None else str(value)
