// Joins the parts of the report. Every action makes a new state, which is drawn and then addressed.

const [runMenu, mapMenu, maps, aside] = ["run", "map", "heatmaps", "aside"].map(byId);
const [diagram, nodeMenu, tokenMenu] = ["diagram", "node", "token"].map(byId);
const attentionView = new AttentionView(byId("attention"), chooseHead);
const transcriptsView = new TranscriptsView(byId("transcripts"));
let state = null;
let drawn = {};
let drawing = Promise.resolve();

/** Show a state. `record` says what becomes of the address: "pushState", "replaceState" or null. */
function go(next, record) {
  state = next;
  if (record) history[record](null, "", addressOf(state));
  document.body.ariaBusy = true;
  const own = (drawing = drawing.then(draw).then(() => slotsDrawn).catch(reportError));
  return own.then(() => own === drawing && (document.body.ariaBusy = false));
}

/** Redraw only what differs from the state last drawn. */
async function draw() {
  const { run, view, cell, head, look, notice } = state;
  byId("notice").textContent = notice;
  byId("notice").hidden = !notice;
  if (run !== drawn.run) showText(run);
  const name = cellName(run, cell) + (view.source ? ` (${view.title})` : "");
  byId("readings").replaceChildren(html("b", {}, name), readingList(run.sources[view.source], cell));
  await drawCharts(state);
  if (look) await markHead(run, look, head);
  const place = look ?? placeOf(run, cell);
  if (view.source) attentionView.explain("Attention is stored for the model's own map, and not for a control.");
  else await attentionView.show(run.attention, place.layer, place.position, run.axes.head?.[place.head] ?? head);
}

/** Vega draws with no pause in which a browser could print, so this serves `beforeprint` too. */
async function drawCharts({ run, view, cell }) {
  byId("explorer").classList.toggle("two", view.maps.length > 1);
  const before = drawn;
  drawn = { run, view, width: onPaper ? "paper" : document.body.clientWidth };
  const resized = drawn.width !== before.width;
  if (run !== before.run || resized) {
    await showFigures(diagram, diagramFigures(run));
    await showFigures(byId("sections"), run.sections.map((section) => chartSection(section)));
  }
  if (view !== before.view || resized) {
    mapMenu.selectedIndex = run.views.indexOf(view);
    for (const name of document.querySelectorAll(".view-name")) name.textContent = view.title;
    await showFigures(maps, mapFigures(run, view));
    await showFigures(byId("curves"), viewCurves(run, view));
    await showFigures(byId("other-maps"), onPaper ? otherMaps(run, view) : []);
  }
  await Promise.all([...maps.querySelectorAll("figure")].map(({ view }) => view.signal("chosen", cell).runAsync()));
}

function showText(run) {
  const index = RUN_IDS.indexOf(run.id);
  transcriptsView.show(run.transcripts);
  for (const part of document.querySelectorAll("[data-run]")) part.hidden = part.dataset.run !== run.id;
  document.querySelectorAll("#overview tbody tr").forEach((row, i) => {
    row.setAttribute("aria-current", i === index);
    if (i === index) reveal(row, row.closest(".scroll"));
  });
  if (runMenu) runMenu.selectedIndex = index;
  fillMenu(mapMenu, run.views.map(({ title }) => title), 0);
  byId("map-choice").hidden = run.views.length < 2;
  for (const noun of document.querySelectorAll(".noun")) noun.textContent = run.noun;
  // Along one axis, charts say more than a map of one row, and no token attends.
  byId(run.chartsFirst ? "notice-js" : "curves").after(byId("sections"));
  byId("attention").hidden = !run.attention && !run.axes.position;
  byId("circuit").hidden = !run.diagram;
  fillMenu(nodeMenu, run.diagram ? headsOf(run).map(({ name }) => name) : [], -1);
  fillMenu(tokenMenu, run.attention?.titles ?? [], -1);
}

async function markHead(run, look, head) {
  nodeMenu.selectedIndex = headsOf(run).findIndex((node) => node.head[0] === look.layer && node.head[1] === head);
  tokenMenu.selectedIndex = look.position;
  await diagram.firstChild.view.signal("node", nodeMenu.value).runAsync();
}

function chooseNode([layer, head]) {
  aside.classList.add("open");
  return go({ ...state, look: { ...state.look, layer }, head }, "replaceState");
}

/** Scroll a list to a row that it hides, and leave the page where it is. */
function reveal(row, list) {
  const [inner, outer] = [row.getBoundingClientRect(), list.getBoundingClientRect()];
  if (inner.top < outer.top || inner.bottom > outer.bottom) {
    list.scrollTop += inner.top - outer.top - outer.height / 2;
  }
}

async function chooseCell(cell, record = "replaceState") {
  aside.classList.add("open");
  await go({ ...state, cell, chosen: true, notice: "" }, record);
}

/** In a map of heads, a head is a cell. */
function chooseHead(head) {
  const { run, cell } = state;
  if (!run.axes.head) return go({ ...state, head }, "replaceState");
  if (head !== null) return chooseCell(cellAt(run, { ...placeOf(run, cell), head: run.axes.head.indexOf(head) }));
  attentionView.show(run.attention, placeOf(run, cell).layer, placeOf(run, cell).position, null);
}

const isSheet = () => getComputedStyle(aside).position === "fixed";

/** Bring the chosen cell into view, clear of the panel that covers the foot of a narrow screen. */
function revealCell(within) {
  const box = within.querySelector('[class*="outline_"] path')?.getBoundingClientRect();
  if (!box) return;
  const { top, bottom } = aside.getBoundingClientRect();
  const down = Math.max(box.bottom + 24 - (isSheet() ? top : innerHeight), 0) + Math.min(box.top - 24, 0);
  // Beside the maps, enough of the panel stays on the screen for its buttons and some attention.
  const needed = byId("cell").offsetHeight + attentionView.controls.offsetHeight + 160;
  scrollBy(0, isSheet() ? down : Math.min(down, bottom - Math.min(needed, innerHeight)));
}

const chooseRun = async (id) => go(await stateIn(id, state), "pushState");

async function followAddress() {
  const { hash } = location;
  const next = await stateAt(hash);
  if (hash !== location.hash) return;
  aside.classList.toggle("open", next.chosen);
  await go(next, null);
  if (isSheet()) revealCell(maps);
}

maps.onclick = async ({ target }) => {
  // Vega keeps each mark's item on its SVG element.
  const cell = target.__data__?.datum?.cell;
  if (cell === undefined) return;
  await chooseCell(cell);
  revealCell(target.closest("figure") ?? maps);
};
diagram.onclick = ({ target }) => target.__data__?.datum?.head && chooseNode(target.__data__.datum.head);
nodeMenu.onchange = () => chooseNode(headsOf(state.run)[nodeMenu.selectedIndex].head);
tokenMenu.onchange = () => go({ ...state, look: { ...state.look, position: tokenMenu.selectedIndex } }, "replaceState");
maps.onkeydown = async (event) => {
  if (event.target !== maps || event.altKey || event.ctrlKey || event.metaKey) return;
  const cell = cellAfterKey(state.run, state.cell, event.key);
  if (cell === null) return;
  event.preventDefault();
  byId("vg-tooltip-element")?.classList.remove("visible");
  // Browsers limit how often the address may change, so a held key is recorded on its release.
  await chooseCell(cell, event.repeat ? null : "replaceState");
  revealCell(maps);
};
maps.onkeyup = () => state.chosen && location.hash !== addressOf(state) && go(state, "replaceState");
mapMenu.onchange = () => go({ ...state, view: state.run.views[mapMenu.selectedIndex], notice: "" }, "pushState");
byId("close").onclick = () => aside.classList.remove("open");
addEventListener("keydown", ({ key }) => key === "Escape" && aside.classList.remove("open"));
if (runMenu) {
  runMenu.onchange = () => chooseRun(RUN_IDS[runMenu.selectedIndex]);
  byId("overview").onclick = (event) => {
    if (!event.target.dataset.id || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    chooseRun(event.target.dataset.id);
  };
}

addEventListener("beforeprint", () => {
  onPaper = true;
  if (state) drawCharts(state);
});
addEventListener("afterprint", () => {
  onPaper = false;
  if (state) go(state, null);
});

for (const [name, node] of [["cell", byId("cell")], ["controls", attentionView.controls]]) {
  new ResizeObserver(() => aside.style.setProperty(`--${name}-height`, `${node.offsetHeight}px`)).observe(node);
}
addEventListener("resize", () => state && !onPaper && go(state, null));
addEventListener("hashchange", followAddress);
// A browser waits to print until the page has loaded, and a frame that is still open delays that.
const hold = document.body.appendChild(html("iframe", { hidden: "" }));
hold.contentDocument.open();
followAddress().finally(() => {
  hold.contentDocument.close();
  hold.remove();
});
