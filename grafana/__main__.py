"""Writes the dashboards' JSON: python -m grafana"""

import json
from pathlib import Path
from string import ascii_uppercase

from grafana_foundation_sdk.builders import common, dashboard, prometheus, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.common import LegendDisplayMode, LegendPlacement, SortOrder, TooltipDisplayMode
from grafana_foundation_sdk.models.dashboard import (
    DashboardCursorSync,
    DashboardLinkType,
    DataSourceRef,
    VariableOption,
    VariableRefresh,
)

from grafana.boards import BOARDS, Board, Panel, series

FOLDER = Path(__file__).with_name("dashboards")
_SOURCE = DataSourceRef(type_val="prometheus", uid="${source}")


def rendered(board: Board) -> str:
    others = dashboard.DashboardLink("decisiond").type(DashboardLinkType.DASHBOARDS).tags(["decisiond"]).keep_time(True)
    built = (
        dashboard.Dashboard(f"decisiond: {board.title}")
        .uid(f"decisiond-{board.uid}")
        .tags(["decisiond"])
        .time("now-1h", "now")
        .refresh("30s")
        .tooltip(DashboardCursorSync.CROSSHAIR)
        .link(others.include_vars(True))
        .with_variable(dashboard.DatasourceVariable("source").label("Prometheus").type("prometheus"))
        .with_variable(_variable("job", "decisiond_config_reload_failed"))
    )
    for label, name in board.variables.items():
        # `.*` also takes in the requests that were refused before they had a model.
        built.with_variable(_variable(label, series(name)).all_value(".*"))
    for number, panel in enumerate(board.panels, 1):
        built.with_panel(_panel(panel).id(number))
    return json.dumps(built.build(), cls=JSONEncoder, indent=2, sort_keys=True) + "\n"


def _variable(label: str, selector: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(label)
        .datasource(_SOURCE)
        .query(f"label_values({selector}, {label})")
        .refresh(VariableRefresh.ON_TIME_RANGE_CHANGED)
        .multi(True)
        .include_all(True)
        .current(VariableOption(text="All", value="$__all"))
    )


def _panel(panel: Panel) -> timeseries.Panel:
    legend = common.VizLegendOptions().show_legend(True).display_mode(LegendDisplayMode.LIST)
    built = (
        timeseries.Panel()
        .title(panel.title)
        .description(panel.sentence)
        .datasource(_SOURCE)
        .unit(panel.unit)
        .min(0)
        .span(12)
        .height(8)
        .legend(legend.placement(LegendPlacement.BOTTOM))
        .tooltip(common.VizTooltipOptions().mode(TooltipDisplayMode.MULTI).sort(SortOrder.DESCENDING))
    )
    for letter, (name, query) in zip(ascii_uppercase, panel.queries.items(), strict=False):
        built.with_target(prometheus.Dataquery().expr(query).legend_format(name).ref_id(letter))
    return built


if __name__ == "__main__":
    for each in BOARDS:
        (FOLDER / f"{each.uid}.json").write_text(rendered(each))
