// Vega-Lite specifications of the maps, curves and scatter plots. Users' text goes in only as data
// or as a title, never into an expression.

// page.css swaps these for the colours of a dark or forced theme. An exported chart keeps them.
const [TEXT, QUIET, RULE] = ["#1b1f24", "#59616b", "#dde1e6"];
const CONFIG = {
  font: "system-ui, sans-serif",
  padding: 4,
  view: { stroke: RULE },
  concat: { spacing: 10 },
  title: { anchor: "start", color: TEXT, fontSize: 12, offset: 4, subtitleColor: QUIET, subtitleFontSize: 11 },
  axis: { labelColor: TEXT, titleColor: QUIET, titleFontWeight: "normal", gridColor: RULE, domainColor: RULE, tickColor: QUIET, tickSize: 3 },
  legend: { labelColor: TEXT, titleColor: TEXT, titleLimit: 340, labelLimit: 240, offset: 8 },
};
const STAR = "M0,-1L.22,-.31L.95,-.31L.36,.12L.59,.81L0,.38L-.59,.81L-.36,.12L-.95,-.31L-.22,-.31Z";
const LABEL_WIDTH = 110;

const rowHeight = (rows) => (rows <= 6 ? 24 : rows <= 40 ? 13 : 11);

const hasGaps = (layers) => Math.max(...layers) - Math.min(...layers) >= layers.length;

/** Each layer stands at its own number, so that those left out show as gaps. `names` replace the numbers. */
function layerAxis(field, layers, title, names = []) {
  const domain = [Math.min(...layers) - 0.5, Math.max(...layers) + 0.5];
  const values = layers.toSorted((a, b) => a - b);
  const labels = { labelOverlap: hasGaps(layers) ? "greedy" : "parity", labelSeparation: 4, labelFlush: false };
  const named = names.length && { labelExpr: "stepNames[datum.value]", labelAngle: names.every((name) => name.length < 4) ? 0 : names.length > 8 ? -55 : -30, labelLimit: LABEL_WIDTH, labelOverlap: names.length > 24 };
  const axis = { title, values, format: "d", grid: false, ...labels, ...named };
  return { field, type: "quantitative", scale: { domain, nice: false, zero: false }, axis };
}

/** A logarithmic axis is marked where there are points, if those are few. */
const logAxis = (steps) => ({ scale: { type: "log", nice: false, padding: 8 }, axis: steps.length <= 12 ? { values: steps, format: ",~g" } : {} });

/** Lines of text that fit `width` pixels. */
const wrapped = (text, width) =>
  text.match(new RegExp(`\\S.{0,${Math.floor(width / 6)}}(?=\\s|$)|\\S+`, "gu")) ?? [];

function isDark(colour) {
  const [red, green, blue] = [1, 3, 5].map((at) => parseInt(colour.slice(at, at + 2), 16));
  return 0.3 * red + 0.59 * green + 0.11 * blue < 128;
}

function colourChannel({ low, high, colours, label, percent, categories }, width) {
  const legend = { title: label, orient: "top" };
  if (categories.length) {
    const keys = { symbolType: "square", symbolStrokeColor: QUIET, symbolStrokeWidth: 0.5, columns: width < 520 ? 2 : 0 };
    return { field: "value", type: "nominal", scale: { domain: categories, range: colours }, legend: { ...legend, ...keys } };
  }
  const ramp = { gradientLength: Math.min(width - 30, 220), gradientThickness: 9, tickCount: 4, format: percent ? ".0%" : "~g" };
  const scale = { domain: [low, high], range: colours, interpolate: "rgb", clamp: true, nice: false };
  return { field: "value", type: "quantitative", scale, legend: { ...legend, ...ramp } };
}

function mapData(run, source, map, panel) {
  const { low, high, colours, categories } = map.scale;
  return panel.cells.flatMap((cells, row) =>
    cells.flatMap((cell, column) => {
      const value = map.codes ? categories[map.codes[cell]] : source.columns[map.column][cell];
      const share = Math.min(Math.max((value - low) / (high - low), 0), 1);
      const star = map.marks?.[cell] && (isDark(colours[Math.round(share * (colours.length - 1))]) ? "#fff" : "#222");
      const layer = run.across.places[column];
      const place = { cell, layer, from: layer - 0.5, to: layer + 0.5, row: panel.rows[row] };
      return [{ ...place, value: value ?? null, star: star || null, name: cellName(run, cell) }];
    }),
  );
}

/** Some panels of a map, one above another. The signal `chosen` outlines a cell. */
function mapSpec(run, source, map, panels, width) {
  const { places: layers, title: columnTitle, names } = run.across;
  const { rows, roles, axis: rowTitle } = panels[0];
  const span = Math.max(...layers) - Math.min(...layers) + 1;
  const margin = Math.min(5.6 * Math.max(...rows.map((row) => row.length)), LABEL_WIDTH) + 36;
  const column = Math.min((width - margin) / span, 48);
  const step = rowHeight(rows.length);
  const values = map.codes ? [] : Object.values(source.columns[map.column]);
  const blanks = hasGaps(layers) || values.includes(null);
  // Many stars are small, or they would drown the colours.
  const marks = Object.values(map.marks ?? []);
  const starSize = marks.filter(Boolean).length < marks.length / 4 ? 0.7 : 0.45;
  const rowColours = rows.map((_, row) => run.roleColours[roles[row]] ?? TEXT);
  const labelColor = { expr: "rowColours[indexof(rowNames, datum.value)]" };
  const y = { field: "row", type: "nominal", scale: { domain: rows }, axis: { title: rowTitle, labelLimit: LABEL_WIDTH, labelColor } };
  const box = { x: layerAxis("from", layers, columnTitle, names), x2: { field: "to" }, y };
  const layer = [
    {
      transform: [{ filter: "datum.value !== null" }],
      // An edge tells a pale cell from a blank.
      mark: { type: "rect", tooltip: { content: "data" }, cursor: "pointer", ...(blanks && { stroke: "#aaa", strokeWidth: 0.5 }) },
      encoding: { ...box, color: colourChannel(map.scale, width), description: { field: "name" } },
    },
    {
      name: "stars",
      transform: [{ filter: "datum.star" }],
      mark: { type: "point", shape: STAR, filled: true, opacity: 1, size: Math.min(starSize * Math.min(column, step), 9) ** 2, aria: false },
      encoding: { x: layerAxis("layer", layers, columnTitle, names), y, fill: { field: "star", type: "nominal", scale: null } },
    },
    {
      name: "outline",
      transform: [{ filter: "datum.cell === chosen" }],
      mark: { type: "rect", filled: false, stroke: "#ff00c8", strokeWidth: 2.5, aria: false },
      encoding: box,
    },
  ];
  const lowest = values.reduce((a, b) => Math.min(a, b ?? a), map.scale.low);
  const notes = [
    map.markMeans && `★ ${map.markMeans}.`,
    roles.includes("entity") && "Orange token: entity.",
    blanks && "Blank: not measured.",
    lowest < map.scale.low - 0.01 && `The lowest cell is ${fixed(lowest)}.`,
  ];
  const note = { text: wrapped(notes.filter(Boolean).join(" "), width - 10) };
  return {
    title: { ...note, color: QUIET, fontSize: 11, fontWeight: "normal", offset: 4 },
    params: [{ name: "chosen", value: -1 }, { name: "rowNames", value: rows }, { name: "rowColours", value: rowColours }, { name: "stepNames", value: names }],
    resolve: { scale: { y: "shared" } },
    vconcat: panels.map((panel, index) => ({
      title: { text: wrapped(panel.title, 0.8 * (width - margin)), frame: "group" },
      data: { values: mapData(run, source, map, panel) },
      width: column * span,
      height: step * rows.length,
      layer: layer.map((part) => (part.name ? { ...part, name: `${part.name}_${index}` } : part)),
    })),
  };
}

/** Along names, the curves' points stand side by side, so that none hides another. */
const curveRows = ({ series, names }) =>
  series.flatMap(({ name, x, mean, low, high, faint }, line) => {
    const shift = names.length ? (0.6 * (line - (series.length - 1) / 2)) / series.length : 0;
    return x.map((at, i) => ({ curve: name, line, faint, at: at + shift, step: names[at] ?? at, value: mean[i], low: low?.[i] ?? null, high: high?.[i] ?? null }));
  });

/** Curves, on an axis that also holds those of the charts in `beside`. */
function curveSpec(chart, beside, width) {
  const ends = beside.flatMap((other) => [
    other.ceiling ?? 0,
    ...curveRows(other).flatMap(({ value, low, high }) => [value, low, high]),
  ]);
  const [low, high] = [Math.min(0, ...ends), Math.max(0, ...ends)];
  const scale = { domain: [low, low === high ? 1 : high], nice: true };
  const y = (field) => ({ field, type: "quantitative", scale, title: chart.y_label });
  const keys = new Map(chart.series.map(({ name, colour }) => [name, colour]));
  const colours = { domain: [...keys.keys()], range: [...keys.values()] };
  const legend = { title: null, orient: "bottom", columns: Math.max(Math.floor(width / 180), 2), symbolOpacity: 1, symbolType: "circle" };
  const steps = [...new Set(chart.series.flatMap(({ x }) => x))];
  const stepped = chart.scale === "steps";
  const x = stepped ? layerAxis("at", steps, chart.x_label, chart.names) : { field: "at", type: "quantitative", title: chart.x_label, ...(chart.scale === "log" && logAxis(steps)) };
  const shared = { x, color: { field: "curve", scale: colours, legend }, detail: { field: "line" } };
  const apart = (stepped && hasGaps(steps)) || steps.length === 1 || chart.names.length > 0;
  const tooltip = [{ field: "curve" }, { field: "step", title: chart.x_label }, ...["value", "low", "high"].map((field) => ({ field, format: ".3~r" }))];
  const level = (value, strokeDash) => ({ data: { values: [{ value }] }, mark: { type: "rule", color: "#888", strokeDash }, encoding: { y: y("value") } });
  return {
    title: { text: wrapped(chart.title, width - 60), subtitle: chart.ceiling === null ? [] : "Dashed: the most possible" },
    params: [{ name: "stepNames", value: chart.names }],
    width: width - 64,
    height: 170,
    data: { values: curveRows(chart) },
    layer: [
      level(0, [1, 0]),
      ...(chart.ceiling === null ? [] : [level(chart.ceiling, [4, 3])]),
      { mark: { type: apart ? "rule" : "area", strokeWidth: 3, opacity: apart ? 0.4 : 0.2 }, encoding: { ...shared, y: y("low"), y2: { field: "high" } } },
      { mark: { type: "line", strokeWidth: chart.names.length ? 0 : 1.5, strokeDash: apart ? [2, 3] : [1, 0] }, encoding: { ...shared, y: y("value") } },
      { transform: [{ filter: "!datum.faint" }], mark: { type: "circle", opacity: 1, size: steps.length > 40 ? 10 : 24 }, encoding: { ...shared, y: y("value"), tooltip } },
    ],
  };
}

const scatterRows = ({ x, y, shade }) => x.map((_, i) => ({ x: x[i], y: y[i], ...(shade && { shade: shade[i] }) }));

/** Points, with the diagonal of perfect prediction; or shaded, on the axes of all shaded plots. */
function scatterSpec(scatter, all, width) {
  const alike = scatter.shade ? all.filter(({ shade }) => shade) : [scatter];
  const ends = (field, parts) => [Math.min, Math.max].map((end) => end(...parts.flatMap((part) => part[field])));
  const axis = (field) => ({ field, type: "quantitative", title: scatter[`${field}_label`], scale: { domain: ends(field, alike), zero: false } });
  const color = scatter.shade ? { field: "shade", type: "quantitative", scale: { scheme: "viridis" }, legend: { title: null, orient: "bottom", gradientThickness: 9 } } : { value: "#0072b2" };
  const diagonal = { data: { values: ends("x", alike).map((x) => ({ x, y: x })) }, mark: { type: "line", color: "#888", strokeDash: [4, 3], clip: true } };
  const points = { data: { values: scatterRows(scatter) }, mark: { type: "circle", size: scatter.x.length > 500 ? 8 : 24, tooltip: true, aria: false }, encoding: { color } };
  const sampled = scatter.total > scatter.x.length ? `${scatter.x.length} of ${scatter.total} examples` : [];
  return {
    title: { text: wrapped(scatter.title, width - 60), subtitle: sampled },
    width: width - 64,
    height: Math.round(width / 2),
    encoding: { x: axis("x"), y: axis("y") },
    layer: scatter.shade ? [points] : [points, diagonal],
  };
}
