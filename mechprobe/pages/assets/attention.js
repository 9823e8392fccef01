// Where one token attends in one layer: every head as a strip, and one head through circuitsvis.

const INK = [194, 65, 12];
const INK_CSS = `rgb(${INK})`;
const SHORT_PROMPT = 4;
let slotCount = 0;
// React draws later than it is asked to. This is settled once all that was asked for is on the page.
let slotsDrawn = Promise.resolve();

/**
 * Mount circuitsvis in `node` once, and return a function that sets what it shows.
 *
 * `CircuitsVis.render` can neither update nor unmount, so calling it for each cell would leak a
 * chart each time. The bundle hides React too: hence a class component made by hand, and an
 * element copied from one of the bundle's own.
 */
function circuitsvisSlot(node) {
  let element = null;
  let mounted = null;
  const waiting = [];
  class Slot {
    componentDidMount() {
      mounted = this;
      this.updater.enqueueForceUpdate(this);
    }
    componentDidUpdate() {
      for (const done of waiting.splice(0)) done();
    }
    render() {
      return element;
    }
  }
  Slot.prototype.isReactComponent = {};
  node.id = `circuitsvis-${slotCount++}`;
  CircuitsVis.render(node.id, Slot);
  return (type, props) => {
    element = { ...CircuitsVis.Hello({}), type, props };
    mounted?.updater.enqueueForceUpdate(mounted);
    const own = new Promise((done) => waiting.push(done));
    slotsDrawn = slotsDrawn.then(() => own);
  };
}

/** ColoredTokens reads a token as HTML, and would show a line break as a space. */
function asMarkup(token) {
  const escaped = token.replaceAll("&", "&amp;").replaceAll("<", "&lt;");
  return escaped.replaceAll("\n", "↵") + (token.includes("\n") ? "\n" : "");
}

/** The tokens that get the most weight, in words. */
function mostAttended(tokens, weights, first) {
  const order = [...weights.keys()].slice(first).sort((a, b) => weights[b] - weights[a]);
  return order
    .slice(0, 5)
    .filter((key) => weights[key] >= 0.005)
    .map((key) => {
      const token = tokens[key].replaceAll("\n", "↵").trim() || "␣";
      return html("span", {}, html("code", {}, token), ` ${fixed(weights[key])}`);
    });
}

const roundWeight = (weight) => Number(weight.toFixed(4));

class AttentionView {
  /** `onHead` is given the number of the head that the reader picks, or null for their mean. */
  constructor(root, onHead) {
    this.onHead = onHead;
    this.title = html("h3");
    this.buttons = html("div", { class: "heads", role: "group", "aria-label": "Head" });
    this.note = html("p", { class: "quiet" });
    this.list = html("div");
    const showText = html("input", { type: "checkbox", checked: "" });
    showText.onchange = () => this.list.classList.toggle("brief", !showText.checked);
    this.textChoice = html("label", {}, showText, "Whole prompts");
    this.panels = [];
    const pattern = html("div", { class: "pattern" });
    this.patternNote = html("p", { class: "quiet" });
    this.within = html(
      "div",
      { class: "within" },
      html("h4", {}, "Among the probed tokens"),
      this.patternNote,
      pattern,
    );
    const legend = html("p", { class: "quiet" }, "Each strip has a row per head, along the whole prompt.");
    const caution = html("p", { class: "quiet" }, "Attention shows where a token looks, not what the model uses.");
    this.body = html("div", { class: "weights" }, legend, this.list, this.within, caution);
    this.controls = html("div", { class: "controls" }, this.title, this.note, this.buttons);
    root.append(this.controls, this.body);
    this.setPattern = circuitsvisSlot(pattern);
  }

  /** Say why there is nothing to show. */
  explain(reason) {
    this.request = null;
    this.body.hidden = this.buttons.hidden = true;
    this.title.textContent = "Attention";
    this.note.textContent = reason;
  }

  /** `layer` and `position` are indices into the data's own lists, and `head` is a head's number. */
  async show(data, layer, position, head) {
    if (!data) return this.explain("This result holds no attention.");
    if (!data.blocks) {
      return this.explain("This run's attention is too large for the page. Report on fewer runs, or select fewer layers.");
    }
    const request = (this.request = { data, layer, position });
    const bytes = await unpack(data.blocks[layer]);
    if (request !== this.request) return;
    this.body.hidden = this.buttons.hidden = false;
    if (data !== this.shown?.data) this.offerHeads(data.heads);
    this.shown = { ...request, bytes };
    this.head = data.heads.includes(head) ? data.heads.indexOf(head) : null;
    this.draw();
  }

  offerHeads(heads) {
    const buttons = [null, ...heads].map((head) => {
      const button = html("button", { type: "button" }, head === null ? "mean" : `${head}`);
      button.onclick = () => this.onHead(head);
      return button;
    });
    this.buttons.replaceChildren(html("span", {}, "Head"), ...buttons, this.textChoice);
  }

  /** One token's weights. A block's first head is the mean, and a byte is 255 √weight. */
  weights(example, head, position) {
    const { data, bytes } = this.shown;
    const [, heads, positions, keys] = data.shape;
    const start = ((example * heads + (head ?? -1) + 1) * positions + position) * keys;
    const row = bytes.subarray(start, start + data.examples[example].tokens.length);
    return Array.from(row, (byte) => (byte / 255) ** 2);
  }

  draw() {
    const { data, layer, position } = this.shown;
    const head = this.head === null ? "mean of the heads" : `head ${data.heads[this.head]}`;
    this.title.textContent = `Where ${data.titles[position]} attends in layer ${data.layers[layer]}, ${head}`;
    this.note.textContent = data.kept
      ? `To keep the file small, only a token's ${data.kept.head} largest weights are kept for` +
        ` each head, and ${data.kept.mean} for the mean; the rest show as 0.`
      : "";
    this.buttons.querySelectorAll("button").forEach((button, index) => {
      button.setAttribute("aria-pressed", index === (this.head ?? -1) + 1);
    });
    data.examples.forEach((_, example) => this.drawExample(example));
    this.list.replaceChildren(...this.panels.slice(0, data.examples.length).map(({ node }) => node));
    this.drawPattern();
  }

  panel(example) {
    if (!this.panels[example]) {
      const [caption, tokens] = [html("h4"), html("div", { class: "tokens" })];
      const strip = html("canvas", { class: "strip", role: "img", "aria-label": "Weights by head" });
      const headAt = (event) =>
        Math.min(Math.floor((Math.max(event.offsetY, 0) / strip.clientHeight) * strip.height), strip.height - 1);
      strip.onclick = (event) => this.onHead(this.shown.data.heads[headAt(event)]);
      strip.onmousemove = (event) => (strip.title = `Head ${this.shown.data.heads[headAt(event)]}`);
      const most = html("p", { class: "most" });
      const node = html("div", { class: "example" }, caption, strip, most, tokens);
      this.list.append(node);
      this.panels[example] = { node, caption, strip, most, setTokens: circuitsvisSlot(tokens) };
    }
    return this.panels[example];
  }

  drawExample(example) {
    const { data, position } = this.shown;
    const { label, where, tokens, queries } = data.examples[example];
    const { caption, strip, most, setTokens } = this.panel(example);
    // Most heads park spare weight on a prompt's first token, which would bleach all the others.
    const first = tokens.length > SHORT_PROMPT ? 1 : 0;
    const fullColour = (weights) => Math.max(...weights.slice(first), 0.01);

    const seen = queries[position] + 1;
    const weights = this.weights(example, this.head, position).slice(0, seen);
    const top = fullColour(weights);
    const parked = first ? ` · the prompt's first token takes ${fixed(weights[0])}` : "";
    const details = ` ${where} · full colour is ${fixed(top)}${parked}`;
    caption.replaceChildren(label ? `Label ${label}` : "Prompt", html("span", { class: "quiet" }, details));
    most.replaceChildren("Most on", ...mostAttended(tokens, weights, first));
    setTokens(CircuitsVis.ColoredTokens, {
      tokens: tokens.slice(0, weights.length).map(asMarkup),
      values: weights.map(roundWeight),
      minValue: -1,
      maxValue: top,
      positiveColor: INK_CSS,
    });

    const rows = Array.from({ length: data.shape[1] - 1 }, (_, h) => this.weights(example, h, position));
    const stripTop = Math.max(...rows.map(fullColour));
    const image = new ImageData(tokens.length, rows.length);
    rows.flat().forEach((weight, pixel) => {
      const chosen = this.head === null || this.head === Math.floor(pixel / tokens.length);
      const opacity = 255 * Math.sqrt(weight / stripTop);
      image.data.set([...(chosen ? INK : [90, 90, 90]), opacity], 4 * pixel);
    });
    Object.assign(strip, { width: image.width, height: image.height });
    strip.style.height = `${rows.length * (rows.length > 16 ? 2 : 5)}px`;
    strip.getContext("2d").putImageData(image, 0, 0);
  }

  drawPattern() {
    const { data } = this.shown;
    const count = data.tokens.length;
    this.within.hidden = count < 2 || !data.square;
    if (this.within.hidden) return;
    const rows = data.tokens.map((_, position) => {
      const row = Array(count).fill(0);
      data.examples.forEach(({ queries }, example) => {
        const weights = this.weights(example, this.head, position);
        queries.forEach((key, column) => (row[column] += weights[key] / data.examples.length));
      });
      return row.map(roundWeight);
    });
    const top = Math.max(...rows.flat(), 0.01);
    const earlier = data.examples.some(({ tokens }) => tokens.length > count);
    this.patternNote.textContent =
      `The mean of these examples; full colour is ${fixed(top)}.` +
      (earlier ? " The rest of each row's weight is on the prompt's other tokens." : "");
    this.setPattern(CircuitsVis.AttentionPattern, {
      maxValue: top,
      tokens: data.tokens,
      attention: rows,
      positiveColor: INK_CSS,
      upperTriColor: "#f1f1f1",
    });
  }
}
