// The address holds the view, as in #run=3fa9c2d1&map=bits&site=mlp_out&layer=4&position=17&head=3.
// It names things and never counts them, so it survives a rebuild with more runs.

const RUN_IDS = [...document.querySelectorAll("header[data-run]")].map((header) => header.dataset.run);
const loaded = new Map();

/** A run's numbers and attention. Only the last two are kept, however many the page holds. */
async function loadRun(id) {
  if (!loaded.has(id)) {
    const run = JSON.parse(new TextDecoder().decode(await unpack(embedded(`numbers-${id}`))));
    if (loaded.size > 1) loaded.delete(loaded.keys().next().value);
    loaded.set(id, { ...run, id, attention: embedded(`attention-${id}`) });
  }
  return loaded.get(id);
}

/** `chosen` is false until the reader picks a cell. `head` is null for the mean of the heads. A
 * circuit's cells are sizes, so its `look` has the layer and position whose attention is shown. */
function addressOf({ run, view, cell, chosen, head, look }) {
  const fields = new URLSearchParams({ run: run.id, map: view.id });
  const place = placeOf(run, cell);
  if (chosen) for (const [axis, steps] of Object.entries(run.axes)) fields.set(axis, steps[place[axis]]);
  for (const [axis, step] of Object.entries(look ?? {})) fields.set(axis, step);
  if (head !== null && !run.axes.head) fields.set("head", head);
  return `#${fields}`;
}

/** The state that an address names, with a notice of whatever it names that isn't there. */
async function stateAt(hash) {
  const fields = new URLSearchParams(hash.slice(1));
  const number = hash.match(/^#run-(\d+)$/)?.[1];
  const id = number ? RUN_IDS[number - 1] : (fields.get("run") ?? RUN_IDS[0]);
  if (!RUN_IDS.includes(id)) {
    const notice = "The run that this address names isn't in this report, so the first is shown.";
    return { ...(await stateAt("")), notice };
  }
  const run = await loadRun(id);
  const indices = Object.entries(run.axes).map(([axis, steps]) => [axis, steps.map(String).indexOf(fields.get(axis))]);
  const head = fields.has("head") ? Number(fields.get("head")) : null;
  const state = settle(run, fields.get("map"), Object.keys(run.axes).some((axis) => axis !== "head" && fields.has(axis)) && Object.fromEntries(indices), head);
  const [layer, position] = ["layer", "position"].map((axis) => Number(fields.get(axis) ?? NaN));
  if (state.look && run.attention?.layers?.includes(layer) && run.attention.titles[position]) {
    Object.assign(state, { look: { layer, position }, head: run.attention.heads.includes(head) ? head : null });
  }
  if (number) state.notice = `This address counts runs. Run ${number} may have been another when the link was made.`;
  return state;
}

/** The same view of another run, as far as it has one. */
async function stateIn(id, { run: from, view, cell, chosen, head }) {
  const run = await loadRun(id);
  const old = placeOf(from, cell);
  const place = { ...run.opening };
  for (const axis of Object.keys(run.axes).filter((axis) => from.axes[axis])) {
    place[axis] = axis === "position" ? samePosition(from, old.position, run) : run.axes[axis].indexOf(from.axes[axis][old[axis]]);
  }
  const kept = view !== from.views[0] && run.views.some((other) => other.id === view.id);
  return settle(run, kept ? view.id : null, chosen && place, head);
}

function settle(run, viewId, place, head) {
  const view = run.views.find(({ id }) => id === viewId);
  const found = place && !Object.values(place).includes(-1) && holds(run, cellAt(run, place));
  const lacks = [viewId && !view && "map", place && !found && "cell"].filter(Boolean);
  return {
    run,
    view: view ?? run.views[0],
    cell: cellAt(run, found ? place : run.opening),
    chosen: Boolean(found),
    head: run.attention?.heads?.includes(head) ? head : null,
    ...(run.diagram && openingLook(run)),
    notice: lacks.length ? `This run doesn't have that ${lacks.join(" or ")}, so it opens on its own.` : "",
  };
}
