// Plays clips side by side: pictures and plots, all at the same step.
// Whatever a user wrote reaches the page through textContent only.

const REST_SECONDS = 0.4; // The last frame is held for this long before the clips start again.
const SPEEDS = [0.25, 0.5, 1, 2, 4];

export function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function sized(canvas) {
  const [width, height] = [canvas.clientWidth, canvas.clientHeight];
  canvas.width = Math.round(width * devicePixelRatio);
  canvas.height = Math.round(height * devicePixelRatio);
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.lineCap = pen.lineJoin = "round";
  return { pen, width, height };
}

function trace(pen, points) {
  pen.beginPath();
  for (const [x, y] of points) pen.lineTo(x, y);
}

// `picture` is an image, or a list of shapes in a scene of the given size.
function paintPicture(canvas, picture, scene) {
  const { pen, width, height } = sized(canvas);
  const isImage = !Array.isArray(picture);
  const [w, h] = isImage ? [picture.naturalWidth, picture.naturalHeight] : scene;
  const scale = Math.min(width / w, height / h);
  pen.translate((width - w * scale) / 2, (height - h * scale) / 2);
  pen.scale(scale, scale);
  if (isImage) return pen.drawImage(picture, 0, 0);
  pen.fillStyle = scene[2];
  pen.roundRect(0, 0, w, h, 8);
  pen.fill();
  pen.clip();
  for (const [colour, radius, points] of picture) {
    pen.fillStyle = pen.strokeStyle = colour;
    trace(pen, [...points, points[0]]);
    pen.fill();
    pen.lineWidth = 2 * radius;
    if (radius) pen.stroke();
  }
}

function paintPlot(canvas, values, step, steps, [low, high]) {
  const { pen, width, height } = sized(canvas);
  const point = (value, i) => [
    6 + (i / Math.max(steps - 1, 1)) * (width - 12),
    height - 6 - (high > low ? (value - low) / (high - low) : 0.5) * (height - 12),
  ];
  const [x, y] = point(values[step], step);
  pen.strokeStyle = "#d5dbe3";
  trace(pen, [[x, 0], [x, height]]);
  pen.stroke();
  pen.fillStyle = pen.strokeStyle = "#2b62b0";
  pen.lineWidth = 2;
  trace(pen, values.map(point));
  pen.stroke();
  pen.beginPath();
  pen.arc(x, y, 3.5, 0, 2 * Math.PI);
  pen.fill();
}

// With enough digits to tell apart a thousandth of the scale, however far that lies from zero.
function written(value, [low, high]) {
  if (!(high > low)) return String(Number(value.toPrecision(7)));
  const decimals = Math.ceil(3 - Math.log10(high - low));
  return value.toFixed(Math.min(Math.max(decimals, 0), 50));
}

async function decode(src) {
  const image = make("img", { src });
  await image.decode();
  return image;
}

export class Player {
  clips = [];
  visible = true;
  #position = 0;
  #painted = null;
  #playing = true;
  #scrubbed = false; // Paused by the slider, which holds only for these clips.
  #painters = [];

  // `stage` takes the clips, and `bar` the controls.
  constructor(stage, bar, setup) {
    Object.assign(this, { stage, setup });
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
    new ResizeObserver(() => (this.#painted = null)).observe(stage);
    requestAnimationFrame((now) => this.#animate(now, now));
  }

  toggle(scrubbed = false) {
    this.#scrubbed = scrubbed;
    this.#playing = !this.#playing;
    this.pause.textContent = this.#playing ? "Pause" : "Play";
  }

  async show(clips) {
    for (const clip of clips) {
      clip.pictures = clip.shapes ?? (clip.images && (await Promise.all(clip.images.map(decode))));
    }
    if (this.#scrubbed) this.toggle();
    this.clips = clips;
    this.steps = Math.max(1, ...clips.map((clip) => clip.length));
    this.scrub.max = this.steps - 1;
    this.#position = 0;
    this.layOut();
  }

  // Call it again after a change to the channels of `setup`.
  layOut() {
    this.#painters = [];
    this.stage.replaceChildren(...this.clips.map((clip) => this.#section(clip)));
    this.#painted = null;
    this.#paint();
  }

  #section(clip) {
    const heading = make("h3", {}, clip.title, " ", make("small", {}, clip.place));
    const section = make("section", { ariaLabel: clip.title }, heading);
    if (clip.pictures) {
      const canvas = make("canvas", { className: "picture" });
      section.append(make("div", { className: "screen" }, canvas));
      // A long clip comes with fewer pictures than steps, spread evenly from its first to its last.
      const each = (clip.pictures.length - 1) / Math.max(clip.length - 1, 1);
      this.#painters.push([clip, (step) => paintPicture(canvas, clip.pictures[Math.round(step * each)], this.setup.canvas)]);
    } else if (clip.missing) {
      section.append(make("p", { className: "screen missing" }, clip.missing));
    }
    let shown = [...this.setup.channels.keys()].filter((index) => this.setup.channels[index].shown);
    if (!shown.length && this.clips.some((other) => !other.pictures)) shown = this.setup.main;
    if (shown.length) section.append(make("div", { className: "plots" }, ...shown.map((index) => this.#plot(clip, index))));
    return section;
  }

  #plot(clip, index) {
    // The scale is that of the whole data. Only an outlier widens it, and then for all clips in view.
    const { key, title, low, high } = this.setup.channels[index];
    const all = this.clips.flatMap((other) => other.values[index]);
    const scale = [all.reduce((a, b) => Math.min(a, b), low), all.reduce((a, b) => Math.max(a, b), high)];
    const [canvas, value] = [make("canvas"), make("output", { ariaLive: "off" })];
    this.#painters.push([clip, (step) => {
      value.textContent = written(clip.values[index][step], scale);
      paintPlot(canvas, clip.values[index], step, this.steps, scale);
    }]);
    const ends = scale.map((end) => make("small", {}, written(end, scale)));
    return make("figure", {},
      make("figcaption", {}, make("span", { dir: "auto" }, title || key), value),
      make("div", { className: "plot" }, make("div", { className: "scale" }, ...ends), make("div", {}, canvas)),
    );
  }

  #paint() {
    const step = Math.min(Math.floor(this.#position), this.steps - 1);
    if (step === this.#painted || !this.clips.length) return;
    this.scrub.value = this.#painted = step;
    this.counter.textContent = `step ${step + 1} of ${this.steps}`;
    for (const [clip, paint] of this.#painters) paint(Math.min(step, clip.length - 1));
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
