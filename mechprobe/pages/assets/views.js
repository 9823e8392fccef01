// The figures of a run: the maps and curves of one view, and the charts that its analysis brings.

// A figure holds about this many rows of cells, so that it fits a printed page.
const MOST_ROWS = 60;

const headingsOf = (run, view) => [...run.headings, ...(view.source ? [view.title] : [])];

const readingList = (source, cell) =>
  html("dl", {}, ...readings(source, cell).flatMap(([title, text]) => [html("dt", {}, title), html("dd", {}, text)]));

/** A row of figures for each group of panels, with a figure for each of the view's maps. */
function mapFigures(run, view) {
  const source = run.sources[view.source];
  const size = Math.max(Math.floor(MOST_ROWS / (run.panels[0].rows.length + 2)), 1);
  const tooltip = ({ cell }) => html("div", {}, html("b", {}, cellName(run, cell)), readingList(source, cell)).innerHTML;
  return [...run.panels.keys()].filter((first) => first % size === 0).map((first) => {
    const panels = run.panels.slice(first, first + size);
    const cells = new Set(panels.flatMap((panel) => panel.cells.flat()));
    const part = panels.length < run.panels.length ? ` ${first / size + 1}` : "";
    const figures = view.maps.map((map) =>
      newFigure({
        name: `the map of ${view.source || map.column}${part}`,
        headings: headingsOf(run, view),
        caveat: view.source ? "" : run.caveat,
        spec: (width) => mapSpec(run, source, map, panels, width),
        rows: () => cellRows(run, source).filter((_, cell) => cells.has(cell)),
        tooltip,
      }),
    );
    return html("div", { class: "maps" }, ...figures);
  });
}

function chartFigure(chart, { panels, shared }, headings) {
  if (!chart.series) {
    const rows = () => scatterRows(chart).map(({ x, y }) => ({ [chart.x_label]: x, [chart.y_label]: y }));
    return newFigure({ name: chart.title, headings, spec: (width) => scatterSpec(chart, panels, width), rows });
  }
  const beside = shared ? panels.filter(({ y_label }) => y_label === chart.y_label) : [chart];
  const along = chart.x_label.toLowerCase();
  const rows = () => curveRows(chart).map(({ curve, step, value, low, high }) => ({ curve, [along]: step, value, low, high }));
  return newFigure({ name: `${chart.title}, ${chart.y_label}`, headings, spec: (width) => curveSpec(chart, beside, width), rows });
}

/** Charts under their title and note. `more` follows the title. */
const chartSection = (section, headings, more = "") =>
  html(
    "section",
    {},
    html("h2", {}, section.title + more),
    html("p", { class: "quiet" }, section.note),
    html("div", { class: section.panels[0].series ? "charts" : "charts wide" }, ...section.panels.map((chart) => chartFigure(chart, section, headings))),
  );

function viewCurves(run, view) {
  const { curves } = run.sources[view.source];
  return curves ? [chartSection(curves, headingsOf(run, view), view.source && `. ${view.title}`)] : [];
}
