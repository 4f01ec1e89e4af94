"""Renders a survey as one HTML file, which can load nothing and run no script but its own."""

from base64 import b64encode
from hashlib import sha256
from heapq import nlargest
from importlib.resources import files

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup

from rackward.analysis.goodput.figures import MEANINGS
from rackward.analysis.incidents.post_mortem import headline, recovery_text
from rackward.analysis.measures.log_measures import spread
from rackward.analysis.text import called, counted, host_list, listed, to_the_second
from rackward.console.map_data import label, map_data
from rackward.console.placements import MAX_SAMPLE
from rackward.console.survey import Survey
from rackward.events.times import rough_duration
from rackward.state.cluster import Cluster

MAX_INCIDENTS = 300
MAX_NODES = 50
MAX_SLICE_SIZES = 24


def render(survey: Survey, cluster: Cluster, source: str, damage: str = "") -> str:
    """`damage` says why the log ends early."""
    history, placements, waits = survey.history, survey.placements, survey.measures.waits
    racks = sorted({rack for frame in history.frames for rack in frame.racks})
    stranded = {rack: history.stranded[rack] / (history.healthy[rack] or 1) for rack in racks}
    frames, data = map_data(history.frames, stranded)
    worst = nlargest(
        MAX_INCIDENTS, survey.incidents, key=lambda each: (each.lost_node_hours, each.down_node_hours)
    )
    wait_sizes = nlargest(MAX_SLICE_SIZES, waits, key=lambda size: waits[size].count)
    slices = placements.slices
    slice_sizes = nlargest(MAX_SLICE_SIZES, slices, key=lambda size: slices[size].total())
    script, style = _asset("report.js"), _asset("report.css")
    template = _environment().from_string(_asset("report.html"))
    return template.render(
        source=source,
        damage=damage,
        cluster=cluster,
        survey=survey,
        totals=history.totals,
        frames=frames,
        racks=[(rack, share, history.stranded[rack]) for rack, share in stranded.items()],
        incidents=sorted(worst, key=lambda each: each.began_at),
        riskiest=list(survey.nodes.items())[:MAX_NODES],
        waits={size: waits[size] for size in sorted(wait_sizes)},
        slices={size: slices[size] for size in sorted(slice_sizes)},
        all_slices=sum(counts.total() for counts in slices.values()),
        whole_slices=sum(counts[1] for counts in slices.values()),
        runs={kind: spread(each.values) for kind, each in placements.run_times.items() if each.count},
        stretches={kind: spread(each.values).median for kind, each in placements.stretches.items()},
        meanings=MEANINGS,
        max_sample=MAX_SAMPLE,
        data=data,
        script=Markup(script),
        style=Markup(style),
        script_hash=_hash(script),
        style_hash=_hash(style),
    )


def _environment() -> Environment:
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(
        label=label,
        counted=counted,
        hosts=host_list,
        listed=listed,
        called=called,
        headline=headline,
        recovery=recovery_text,
        duration=lambda seconds: "none" if seconds is None else rough_duration(seconds),
        time=lambda epoch: to_the_second(epoch)[:-1].replace("T", " "),
        number=lambda amount: f"{amount:,.1f}" if 0 < amount < 10 and amount % 1 else f"{amount:,.0f}",
        share=lambda part, whole: f"{part / whole:.1%}" if whole else "none",
    )
    return environment


def _asset(name: str) -> str:
    return files("rackward.console").joinpath(name).read_text("utf-8")


def _hash(text: str) -> str:
    return b64encode(sha256(text.encode()).digest()).decode()
