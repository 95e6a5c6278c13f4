// Every channel as a small plot. Pressing one opens or closes its full plot.
import { make, makeSvg } from "./elements.js";
import { COLOURS, SIZE, legend, line, linesOf, panelName, pointsOf, valuesOf } from "./plots.js";
import { Scale } from "./scales.js";

function sparkline(panel, view) {
  const scale = new Scale(valuesOf(panel, view), view.channels[panel.columns[0]].span);
  const drawing = makeSvg("svg", { viewBox: `0 0 ${SIZE} ${SIZE}`, preserveAspectRatio: "none" });
  const draw = (values, length, style) => {
    const [first, setpoint] = linesOf(values, panel, view).map((series) => pointsOf(series, length, scale, view));
    if (panel.kind === "gap") drawing.append(line(setpoint, `setpoint ${style}`));
    drawing.append(line(first, style));
  };
  view.clips.forEach((clip, index) => {
    if (clip.baseline) draw(clip.baseline, clip.baselineLength, "baseline");
    draw(clip.values, clip.length, `colour${index % COLOURS}`);
  });
  return drawing;
}

export class Overview {
  #summary = make("summary");
  #tiles = make("div");
  #draw = () => {};

  // `choose` is called with the panel whose tile was pressed.
  constructor(open, choose) {
    this.choose = choose;
    this.element = make("details", { className: "overview", open, ontoggle: () => this.#draw() }, this.#summary, this.#tiles);
  }

  show(panels, view) {
    const trends = panels.filter((panel) => panel.kind !== "path");
    const isWanted = trends.some((panel) => !panel.shown) || this.#tiles.childElementCount > 0;
    this.element.hidden = !view.clips.length || !isWanted;
    const sides = view.clips.length > 1 ? view.clips.map((clip, index) => [clip.title, `colour${index % COLOURS}`]) : [];
    this.#summary.replaceChildren(`All ${view.channels.length} channels`, ...legend(sides));
    this.#draw = () => {
      if (this.element.hidden || !this.element.open) return;
      const { scrollTop } = this.#tiles;
      const focused = [...this.#tiles.children].indexOf(document.activeElement);
      this.#tiles.replaceChildren(...trends.map((panel) => this.#tile(panel, view)));
      this.#tiles.children[focused]?.focus();
      this.#tiles.scrollTop = scrollTop;
    };
    this.#draw();
  }

  #tile(panel, view) {
    const name = panelName(panel, view.channels);
    const properties = { title: name, ariaPressed: panel.shown, onclick: () => this.choose(panel) };
    return make("button", properties, make("small", { dir: "auto" }, name), sparkline(panel, view));
  }
}
