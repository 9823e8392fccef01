// A run's cells. A cell is an index into the flattened map; its `place` has an index per axis.

function placeOf(run, cell) {
  const place = {};
  for (const axis of Object.keys(run.axes).reverse()) {
    place[axis] = cell % run.axes[axis].length;
    cell = Math.floor(cell / run.axes[axis].length);
  }
  return place;
}

const cellAt = (run, place) =>
  Object.entries(run.axes).reduce((cell, [axis, steps]) => cell * steps.length + place[axis], 0);

function cellName(run, cell) {
  const place = placeOf(run, cell);
  return Object.entries(run.titles).map(([axis, titles]) => titles[place[axis]]).join(", ");
}

/** What was measured at a cell, as pairs of a title and a text. */
function readings(source, cell) {
  return source.lines.flatMap(({ name, title, prefix, digits, percent, unit, signed, test, categories }) => {
    const [value, low, high, p] = [name, `${prefix}low`, `${prefix}high`, test].map(
      (column) => source.columns[column]?.[cell] ?? null,
    );
    if (value === "") return [];
    if (value === null) return [[title, "not measured"]];
    if (typeof value === "boolean") return [[title, value ? "yes" : "no"]];
    const chance = p < 0.0001 ? "p < 0.0001" : `p = ${Number(p?.toFixed(4))}`;
    const tested = p === null ? "" : `; ${p <= 0.05 ? "passes" : "doesn't pass"}, ${chance}`;
    if (typeof value === "string") return [[title, (Object.hasOwn(categories, value) ? categories[value] : value) + tested]];
    const shown = (number) => (percent ? fixed(100 * number, 0) + (unit ? "" : "%") : fixed(number, digits));
    const sign = signed && parseFloat(shown(value)) > 0 ? "+" : "";
    const interval = low === null ? "" : ` (95% interval ${shown(low)} to ${shown(high)})`;
    return [[title, sign + shown(value) + interval + tested]];
  });
}

/** Of a map of neurons, the page holds only the cells that it draws. */
const holds = (run, cell) => cell in Object.values(run.sources[""].columns)[0];

/** A row for each of these cells, under the names that cells.csv uses. */
function cellRows(run, source, cells) {
  const columns = Object.entries(source.columns);
  return cells.toSorted((a, b) => a - b).map((cell) => {
    const place = placeOf(run, cell);
    const along = Object.entries(run.along).map(([name, [axis, steps]]) => [name, steps[place[axis]]]);
    const where = Object.entries(run.axes).map(([axis, steps]) => [axis, steps[place[axis]]]);
    const values = columns.map(([name, column]) => [name, column[cell]]);
    return Object.fromEntries([...where, ...along, ...values]);
  });
}

/** The position in `to` that answers to one in `from`, or -1. Questions differ in length. */
function samePosition(from, index, to) {
  if (index === from.last) return to.last ?? -1;
  const exact = to.titles.position.indexOf(from.titles.position[index]);
  return exact >= 0 ? exact : to.along.token[1].indexOf(from.along.token[1][index]);
}

/** The cell that a key moves to. The panels are stacked, so up and down run on into the next. */
function cellAfterKey(run, cell, key) {
  const rows = run.panels.flatMap((panel) => panel.cells);
  const perPanel = run.panels[0].rows.length;
  const { places } = run.across;
  const order = [...places.keys()].sort((a, b) => places[a] - places[b]);
  const step = {
    ArrowLeft: [-1, 0],
    ArrowRight: [1, 0],
    ArrowUp: [0, -1],
    ArrowDown: [0, 1],
    Home: [-order.length, 0],
    End: [order.length, 0],
    PageUp: [0, -perPanel],
    PageDown: [0, perPanel],
    Enter: [0, 0],
  }[key];
  if (!step) return null;
  const row = rows.findIndex((cells) => cells.includes(cell));
  if (row < 0) return rows[0][0];
  const column = order.indexOf(rows[row].indexOf(cell)) + step[0];
  return (rows[row + step[1]] ?? rows[row])[order[Math.min(Math.max(column, 0), order.length - 1)]];
}
