// Plays clips side by side: pictures and plots, all at the same step.
import { make } from "./elements.js";
import { Overview } from "./overview.js";
import { path } from "./paths.js";
import { picturesOf, screen } from "./pictures.js";
import { timeAxis, trend } from "./plots.js";

const REST_SECONDS = 0.4; // The last frame is held for this long before the clips start again.
const SPEEDS = [0.25, 0.5, 1, 2, 4];

export class Player {
  clips = [];
  visible = true;
  onChoice = () => {}; // Called when the overview has opened or closed a plot.
  #position = 0;
  #painted = null;
  #playing = true;
  #scrubbed = false; // Paused by the slider, which holds only for these clips.
  #parts = [];

  // `stage` takes the clips, and `bar` the controls. The overview goes below the stage.
  constructor(stage, bar, setup) {
    this.stage = stage;
    this.setup = setup;
    this.overview = new Overview(setup.overview, (panel) => this.#choose(panel));
    stage.after(this.overview.element);
    this.pause = make("button", { className: "pause", onclick: () => this.toggle() }, "Pause");
    this.scrub = make("input", { className: "scrub", type: "range", min: 0, ariaLabel: "Step" });
    this.counter = make("output", { className: "step", ariaLive: "off" });
    const speeds = SPEEDS.map((value) => make("option", { value, selected: value === 1 }, `${value}×`));
    this.speed = make("select", { ariaLabel: "Speed" }, ...speeds);
    bar.append(this.pause, this.scrub, this.counter, this.speed);
    this.scrub.oninput = () => {
      if (this.#playing) this.toggle(true);
      this.#position = Number(this.scrub.value);
      this.#paint();
    };
    requestAnimationFrame((now) => this.#animate(now, now));
  }

  toggle(scrubbed = false) {
    this.#scrubbed = scrubbed;
    this.#playing = !this.#playing;
    this.pause.textContent = this.#playing ? "Pause" : "Play";
  }

  async show(clips) {
    for (const clip of clips) clip.pictures = await picturesOf(clip);
    if (this.#scrubbed) this.toggle();
    this.clips = clips;
    this.steps = Math.max(1, ...clips.flatMap((clip) => [clip.length, clip.baselineLength ?? 0]));
    this.scrub.max = this.steps - 1;
    this.#position = 0;
    this.layOut();
  }

  // Call it again after a change to the panels of `setup`.
  layOut() {
    const { channels, panels } = this.setup;
    const shown = panels.filter((panel) => panel.shown);
    const movers = shown.flatMap((panel) => panel.movers);
    const view = { channels, panels: shown, movers, clips: this.clips, steps: this.steps };
    this.#parts = [];
    this.stage.replaceChildren(...this.clips.map((clip) => this.#section(clip, view)));
    this.overview.show(this.setup.panels, view);
    this.#painted = null;
    this.#paint();
  }

  #choose(panel) {
    panel.shown = !panel.shown;
    this.layOut();
    this.onChoice();
    const place = this.setup.panels.filter(({ shown }) => shown).indexOf(panel);
    this.stage.querySelectorAll("figure")[place]?.scrollIntoView({ block: "nearest" });
  }

  #section(clip, view) {
    const added = ({ figure, paint }) => {
      this.#parts.push({ clip, paint });
      return figure;
    };
    const heading = make("h3", {}, clip.title, " ", make("small", {}, clip.place));
    const section = make("section", { ariaLabel: clip.title }, heading);
    if (clip.pictures) section.append(added(screen(clip, this.setup.canvas)));
    else if (clip.missing) section.append(make("p", { className: "missing" }, clip.missing));

    const shown = view.panels;
    const figures = shown.map((panel) => added((panel.kind === "path" ? path : trend)(clip, panel, view)));
    const lastTrend = shown.findLastIndex((panel) => panel.kind !== "path");
    if (lastTrend >= 0) figures.splice(lastTrend + 1, 0, timeAxis(this.steps, this.setup.seconds));
    if (shown.length) section.append(make("div", { className: "plots" }, ...figures));
    return section;
  }

  #paint() {
    const step = Math.min(Math.floor(this.#position), this.steps - 1);
    if (step === this.#painted || !this.clips.length) return;
    this.#painted = step;
    this.scrub.value = step;
    this.counter.textContent = `step ${step + 1} of ${this.steps}`;
    for (const { clip, paint } of this.#parts) paint(Math.min(step, clip.length - 1));
  }

  #animate(before, now) {
    requestAnimationFrame((next) => this.#animate(now, next));
    if (!this.visible || !this.clips.length) return;
    const rate = this.setup.rate * this.speed.value;
    if (this.#playing) this.#position += ((now - before) / 1000) * rate;
    this.#position %= this.steps + REST_SECONDS * rate;
    this.#paint();
  }
}
