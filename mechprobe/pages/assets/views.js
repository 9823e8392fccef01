// The figures of a run: the maps and curves of one view, and the charts that its analysis brings.

// A figure's panels take at most this many pixels, so that it fits a printed page.
const TALLEST = 880;
const PANEL_MARGIN = 56;

const readingList = (source, cell) =>
  html("dl", {}, ...readings(source, cell).flatMap(([title, text]) => [html("dt", {}, title), html("dd", {}, text)]));

const inChunks = (items, size) => [...items.keys()].filter((i) => i % size === 0).map((i) => items.slice(i, i + size));

/** The panels of each figure. On paper, one that is taller than a page is cut between its rows. */
function panelGroups({ panels }) {
  const count = panels[0].rows.length;
  const fitting = Math.floor(TALLEST / (count * rowHeight(count) + PANEL_MARGIN));
  if (fitting || !onPaper) return inChunks(panels, Math.max(fitting, 1));
  const size = Math.floor((TALLEST - PANEL_MARGIN) / rowHeight(count));
  return panels.flatMap((panel) => {
    const [rows, roles, cells] = [panel.rows, panel.roles, panel.cells].map((all) => inChunks(all, size));
    return rows.map((_, i) => [{ ...panel, rows: rows[i], roles: roles[i], cells: cells[i] }]);
  });
}

/** A row of figures for each group of panels, with a figure for each of the view's maps. */
function mapFigures(run, view) {
  const source = run.sources[view.source];
  const tooltip = ({ cell }) => html("div", {}, html("b", {}, cellName(run, cell)), readingList(source, cell)).innerHTML;
  return panelGroups(run).map((panels, index, groups) => {
    const figures = view.maps.map((map) =>
      newFigure({
        name: `map${groups.length > 1 ? ` ${index + 1}` : ""} of ${view.source || map.scale.label}`,
        headings: map.headings,
        caveat: map.caveat,
        spec: (width) => mapSpec(run, source, map, panels, width),
        rows: () => cellRows(run, source, panels.flatMap((panel) => panel.cells.flat())),
        tooltip,
      }),
    );
    return html("div", { class: "maps" }, ...figures);
  });
}

function chartFigure(chart, { title, panels, shared, headings, note, caveat }, source) {
  const about = { name: [...new Set([source, chart.title, chart.y_label, title])].filter(Boolean).join(", "), headings, note, caveat };
  if (!chart.series) {
    const rows = () => scatterRows(chart).map(({ x, y }) => ({ [chart.x_label]: x, [chart.y_label]: y }));
    return newFigure({ ...about, spec: (width) => scatterSpec(chart, panels, width), rows });
  }
  const beside = shared ? panels.filter(({ y_label }) => y_label === chart.y_label) : [chart];
  const along = chart.x_label.toLowerCase();
  const rows = () => curveRows(chart).map(({ curve, step, value, low, high }) => ({ curve, [along]: step, value, low, high }));
  return newFigure({ ...about, spec: (width) => curveSpec(chart, beside, width), rows });
}

/** Charts under their title and note. Those of a control's `view` say so. */
function chartSection(section, view) {
  const { title, note, panels } = section;
  const wide = !panels[0].series || panels.length === 1;
  const figures = panels.map((chart) => chartFigure(chart, section, view?.source));
  const heading = html("h2", {}, view?.source ? `${title}. ${view.title}` : title);
  return html("section", {}, heading, html("p", { class: "quiet" }, note), html("div", { class: wide ? "charts wide" : "charts" }, ...figures));
}

function viewCurves(run, view) {
  const { curves } = run.sources[view.source];
  return curves ? [chartSection(curves, view)] : [];
}

/** On paper there is no menu, so the run's other maps follow the one that is shown. */
function otherMaps(run, shown) {
  const seen = new Set(shown.maps.map(({ column }) => `${shown.source} ${column}`));
  return run.views.flatMap((view) => {
    const unseen = view.maps.filter(({ column }) => !seen.has(`${view.source} ${column}`));
    for (const { column } of unseen) seen.add(`${view.source} ${column}`);
    return unseen.length ? [html("section", {}, html("h2", {}, view.title), ...mapFigures(run, { ...view, maps: unseen }))] : [];
  });
}
