// A chart on the page, with the buttons that save it and its numbers.

const EXPORT_WIDTH = 640;
// The width of A4's text. Figures are drawn to fit it, since shrinking would make their text tiny.
const PAPER_WIDTH = 680;
let onPaper = false;
const EMBEDDING = { renderer: "svg", actions: false, config: CONFIG };
const canHover = matchMedia("(hover: hover)");

/** Text that a spreadsheet would run gets an apostrophe, as in the package's own files. */
function csvField(value) {
  if (typeof value !== "string") return value ?? "";
  const guarded = /^'*(?:[\t\r]|\s*[=+\-@])/.test(value) ? `'${value}` : value;
  return /[",\n\r]/.test(guarded) ? `"${guarded.replaceAll('"', '""')}"` : guarded;
}

const asCsv = (rows) =>
  [Object.keys(rows[0]), ...rows.map(Object.values)].map((row) => `${row.map(csvField)}\r\n`).join("");

function download(name, blob) {
  const href = URL.createObjectURL(blob);
  html("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** A chart that will be seen alone names its run above, and says below how to read it. */
async function standAlone({ spec, headings, note, caveat, run }) {
  const { params, ...chart } = spec(EXPORT_WIDTH);
  const [text, ...subtitle] = headings.map((heading) => wrapped(heading, EXPORT_WIDTH * 0.9));
  const below = { text: [note, caveat, `Run ${run}.`].flatMap((text) => wrapped(text ?? "", EXPORT_WIDTH)), orient: "bottom", offset: 10, color: QUIET, fontSize: 11, fontWeight: "normal" };
  // Otherwise the legend would leave its chart, for the edge of the sheet.
  const resolve = { scale: { color: "independent" } };
  const title = { text, subtitle: subtitle.flat(), offset: 12 };
  const sheet = { params, title, resolve, vconcat: [{ title: below, resolve, vconcat: [chart] }], background: "white", padding: 12 };
  return (await vegaEmbed(html("div"), sheet, { ...EMBEDDING, renderer: "none" })).view;
}

const EXPORTS = {
  SVG: async (chart) => new Blob([await (await standAlone(chart)).toSVG()], { type: "image/svg+xml" }),
  PNG: async (chart) => {
    const canvas = await (await standAlone(chart)).toCanvas(3);
    return new Promise((resolve) => canvas.toBlob(resolve));
  },
  CSV: async (chart) => new Blob([asCsv(chart.rows())], { type: "text/csv" }),
};

const slug = (text, most) => [...(text.toLowerCase().match(/[\p{L}\p{N}]+/gu) ?? []).join("-")].slice(0, most).join("");

/** An empty figure of the run being drawn. `chart` has `name`, `headings`, `spec(width)` and
 * `rows()`, and maybe a `note` and a `caveat`. Its files are named by its task, run and name. */
function newFigure(chart) {
  const run = drawn.run.id;
  const file = [slug(chart.headings[0], 24), run, slug(chart.name, 100)].filter(Boolean).join("-");
  const buttons = Object.entries(EXPORTS).map(([kind, make]) => {
    const button = html("button", { type: "button", "aria-label": `Save ${chart.name} as ${kind}` }, kind);
    button.onclick = async () => download(`${file}.${kind.toLowerCase()}`, await make({ ...chart, run }));
    return button;
  });
  const node = html("figure", {}, html("div", { class: "chart" }), html("div", { class: "save" }, ...buttons));
  return Object.assign(node, { chart });
}

/** Draw a figure as wide as it stands, or at `width`, and keep its Vega view. */
async function drawFigure(figure, width = figure.clientWidth) {
  const { spec, tooltip } = figure.chart;
  const options = {
    ...EMBEDDING,
    // On a touch screen a tooltip would never go away.
    tooltip: canHover.matches && { theme: "dark", ...(tooltip && { formatTooltip: tooltip }) },
  };
  const sized = { ...spec(Math.max(width, 280)), background: "transparent" };
  figure.view = (await vegaEmbed(figure.firstChild, sized, options)).view;
}

const paperWidth = ({ parentNode: { classList, children } }) =>
  PAPER_WIDTH / (classList.contains("charts") ? Math.min(children.length, 2) : children.length) - 8;

/** Put figures in place of those that `root` holds. It keeps its height, so the page stays put. */
async function showFigures(root, nodes) {
  for (const figure of root.querySelectorAll("figure")) figure.view?.finalize();
  root.style.minHeight = `${root.offsetHeight}px`;
  root.replaceChildren(...nodes);
  await Promise.all([...root.querySelectorAll("figure")].map((figure) => drawFigure(figure, onPaper ? paperWidth(figure) : undefined)));
  root.style.minHeight = "";
}
