// A circuit as a layered graph. Choosing one of its heads opens that head's attention.

const headsOf = (run) => run.diagram.nodes.filter(({ head }) => head);

function diagramSpec({ title, note, label, nodes, links, largest, colours, box }, width) {
  const [columns, rows] = ["x", "y"].map((axis) => 1 + Math.max(...nodes.map((node) => node[axis])));
  const column = Math.min((width - 20) / (columns + 1), 64);
  const axis = (field, domain) => ({ field, type: "quantitative", scale: { domain, nice: false, zero: false }, axis: null });
  const [x, y] = [(field) => axis(field, [-1, columns]), (field) => axis(field, [-0.5, rows - 0.5])];
  const points = links.flatMap(({ x, y, ...link }) => x.map((at, step) => ({ ...link, step, x: at, y: y[step] })));
  const boxes = nodes.map((node) => ({
    ...node,
    left: node.x - box[0] / 2,
    right: node.x + box[0] / 2,
    low: node.y - box[1] / 2,
    high: node.y + box[1] / 2,
  }));
  const scale = { type: "sqrt", domain: [-largest, 0, largest], range: colours, interpolate: "rgb" };
  const legend = label ? { title: label, orient: "top", gradientLength: 200, gradientThickness: 9, tickCount: 3 } : null;
  const edges = {
    x: x("x"),
    y: y("y"),
    order: { field: "step" },
    detail: { field: "name" },
    color: { field: "value", type: "quantitative", scale, legend },
    strokeWidth: { field: "width", type: "quantitative", scale: null },
    strokeDash: { condition: { test: "datum.dashed", value: [3, 2] }, value: [1, 0] },
    tooltip: [{ field: "name", title: "Edge" }, ...(label ? [{ field: "value", title: label, format: ".2~r" }] : [])],
  };
  const chosen = (value, otherwise) => ({ condition: { test: "datum.name === node", value }, value: otherwise });
  const place = { x: x("left"), x2: { field: "right" }, y: y("low"), y2: { field: "high" } };
  const look = { fill: { condition: { test: "datum.head", value: "white" }, value: "#e4e7eb" }, stroke: chosen("#ff00c8", "#333"), strokeWidth: chosen(2.5, 0.7) };
  return {
    title: { text: wrapped(title, width - 20), subtitle: wrapped(note, width - 20) },
    params: [{ name: "node", value: "" }],
    width: column * (columns + 1),
    height: 32 * rows,
    view: { stroke: null },
    data: { values: boxes },
    layer: [
      { data: { values: points }, mark: { type: "line", opacity: 0.9, aria: false }, encoding: edges },
      { mark: { type: "rect", cornerRadius: 3, cursor: { expr: "datum.head ? 'pointer' : ''" } }, encoding: { ...place, ...look, description: { field: "name" } } },
      { mark: { type: "text", color: "#222", fontSize: Math.min(column / 4.6, 11), cursor: { expr: "datum.head ? 'pointer' : ''" }, aria: false }, encoding: { x: x("x"), y: y("y"), text: { field: "name" } } },
    ],
  };
}

function diagramFigures(run) {
  const { diagram, headings, caveat } = run;
  if (!diagram) return [];
  const rows = () => diagram.links.map(({ name, value }) => ({ edge: name, ...(diagram.label && { [diagram.label]: value }) })).reverse();
  return [newFigure({ name: "the circuit", headings, caveat, spec: (width) => diagramSpec(diagram, width), rows })];
}

/** Where a circuit's attention opens: at the sender of its strongest edge that leaves a head. */
function openingLook(run) {
  const senders = run.diagram.links.map(({ name }) => name.split("->")[0]).reverse();
  const heads = new Map(headsOf(run).map(({ name, head }) => [name, head]));
  const [layer, head] = heads.get(senders.find((name) => heads.has(name))) ?? [0, null];
  return { look: { layer, position: (run.attention?.titles?.length ?? 1) - 1 }, head };
}
