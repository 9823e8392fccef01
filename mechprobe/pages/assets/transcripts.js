// Transcripts, with each token coloured by a monitor's score through circuitsvis.

class TranscriptsView {
  constructor(root) {
    this.root = root;
    this.panels = [];
    [this.title, this.note] = [html("h2"), html("p", { class: "quiet" })];
    this.list = html("div", { class: "transcripts" });
    root.append(this.title, this.note, this.list);
  }

  show(data) {
    this.root.hidden = !data;
    if (!data) return;
    [this.title.textContent, this.note.textContent] = [data.title, data.note];
    data.examples.forEach(({ title, about, tokens, values }, index) => {
      const { caption, setTokens } = this.panel(index);
      caption.replaceChildren(title, html("span", { class: "quiet" }, ` ${about}`));
      const colours = { positiveColor: "#f08c4b", negativeColor: "#6cb4e4" };
      setTokens(CircuitsVis.ColoredTokens, { tokens: tokens.map(asMarkup), values, minValue: -data.reach, maxValue: data.reach, ...colours });
    });
    this.panels.forEach(({ node }, index) => (node.hidden = index >= data.examples.length));
  }

  panel(index) {
    if (!this.panels[index]) {
      const [caption, tokens] = [html("h4"), html("div", { class: "tokens" })];
      const node = html("div", {}, caption, html("div", { class: "transcript", tabindex: 0 }, tokens));
      this.list.append(node);
      this.panels[index] = { node, caption, setTokens: circuitsvisSlot(tokens) };
    }
    return this.panels[index];
  }
}
