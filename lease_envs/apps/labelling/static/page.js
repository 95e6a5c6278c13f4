// The labelling page. Whatever a user wrote reaches the page through textContent or value only.
import { paintPicture, paintPlot, short } from "./canvas.js";

const STEPS_PER_SECOND = 30;
const REST_STEPS = 12; // The last frame is held for this long before the clips start again.
const $ = (selector) => document.querySelector(selector);
const make = (tag, properties = {}) => Object.assign(document.createElement(tag), properties);
const sections = [...document.querySelectorAll(".clips section")];

let setup, shown;
let position = 0, playing = true, busy = false, painted = null;
const answered = []; // This tab's answers, so that undo leaves those of other tabs alone.

function notify(text) {
  $("#notice").textContent = text;
  $("#notice").hidden = !text;
}

async function call(route, body) {
  const post = { method: "POST", headers: { "Content-Type": "application/json" } };
  const response = await fetch(route, body && { ...post, body: JSON.stringify(body) }).catch(() => {
    throw new Error("The server does not answer. Start `lease label` again, then repeat this.");
  });
  const reply = await response.json();
  if (!response.ok) throw new Error(reply.error);
  return reply;
}

// One request at a time, and the page moves on only when the server has stored the answer.
async function request(route, body, then = () => {}) {
  if (busy) return;
  document.body.ariaBusy = busy = true;
  try {
    const reply = await call(route, body);
    notify(reply.pair ? "" : "Every pair of this data has been answered.");
    then(reply);
    await show(reply);
  } catch (error) {
    notify(error.message);
  }
  document.body.ariaBusy = busy = false;
}

function answer(preferred) {
  const pair = shown?.pair;
  if (!pair) return;
  request("/api/answer", { pair, preferred }, (reply) => {
    if (reply.stored) answered.push(pair);
    else notify("That pair already had another answer, which was kept.");
  });
}

function undo() {
  const pair = answered.at(-1) ?? shown?.status.last;
  if (!pair) return;
  request("/api/undo", { pair }, () => {
    answered.pop();
    notify("Your answer to this pair was taken back.");
  });
}

async function decode(src) {
  const image = make("img", { src });
  await image.decode();
  return image;
}

async function show(reply) {
  for (const clip of reply.clips) clip.images &&= await Promise.all(clip.images.map(decode));
  shown = reply;
  position = 0;
  painted = null;
  showStatus(reply.status);
  $(".clips").hidden = !reply.pair;
  if (!reply.pair) return;
  $("#scrub").max = reply.pair.length - 1;
  ["first", "second"].forEach((side, i) => {
    const place = `episode ${reply.pair[`${side}_episode`]}, from step ${reply.pair[`${side}_start`]}`;
    sections[i].querySelector("small").textContent = place;
  });
}

function showStatus({ labels, ties, skips, checks, hits, interval, last }) {
  const percent = (share) => `${Math.round(100 * share)}%`;
  $("#count").textContent = labels;
  $("#tally").textContent = `${ties} tied, ${skips} skipped`;
  $("#undo").disabled = !last;
  $("#accuracy").textContent = checks
    ? `The reward predicted ${hits} of your last ${checks} checks`
    : "No predictions yet";
  $("#advice").textContent = checks
    ? `Likely accuracy: ${percent(interval[0])} to ${percent(interval[1])}. ` +
      (interval[0] >= 0.75 ? "It follows you well, so you can stop." : "More labels will help.")
    : "Every third pair is a check: the reward guesses before you answer.";
}

function layOutPlots() {
  localStorage.setItem(setup.memory, JSON.stringify(setup.channels));
  for (const section of sections) {
    const figures = setup.channels.flatMap((channel, index) => {
      if (!channel.shown) return [];
      const [figure, caption] = [make("figure"), make("figcaption")];
      caption.append(make("span", { textContent: channel.title || channel.key }), make("output"));
      figure.append(caption, make("canvas"));
      figure.dataset.channel = index;
      return [figure];
    });
    section.querySelector(".plots").replaceChildren(...figures);
  }
  painted = null;
}

function listChannels() {
  // Choices made on the page last for as long as the command line's stay the same.
  setup.memory = JSON.stringify([setup.name, setup.channels]);
  if (!setup.pictures && !setup.channels.some((channel) => channel.shown)) {
    for (const channel of setup.channels.slice(0, 4)) channel.shown = true;
  }
  setup.channels = JSON.parse(localStorage.getItem(setup.memory)) ?? setup.channels;
  for (const channel of setup.channels) {
    const { key } = channel;
    const box = make("input", { type: "checkbox", checked: channel.shown, ariaLabel: `Plot ${key}` });
    const title = make("input", { type: "text", value: channel.title, placeholder: key, title: key });
    const row = make("div");
    row.append(box, title);
    row.oninput = () => {
      Object.assign(channel, { shown: box.checked, title: title.value });
      layOutPlots();
    };
    $("#channels").append(row);
  }
  layOutPlots();
}

function paint(step) {
  $("#scrub").value = step;
  $("#step").textContent = `step ${step + 1} of ${shown.pair.length}`;
  shown.clips.forEach((clip, side) => {
    if (setup.pictures) paintPicture(sections[side].querySelector(".picture"), clip, step, setup.canvas);
    for (const figure of sections[side].querySelectorAll("figure")) {
      const values = clip.values[figure.dataset.channel];
      const both = shown.clips.flatMap((other) => other.values[figure.dataset.channel]);
      figure.querySelector("output").textContent = short(values[step]);
      paintPlot(figure.querySelector("canvas"), values, both, step);
    }
  });
}

function animate(before, now) {
  if (shown?.pair) {
    const { length } = shown.pair;
    const advance = ((now - before) / 1000) * STEPS_PER_SECOND * $("#speed").value;
    if (playing) position = (position + advance) % (length + REST_STEPS);
    const step = Math.min(Math.floor(position), length - 1);
    if (step !== painted) paint((painted = step));
  }
  requestAnimationFrame((next) => animate(now, next));
}

function play(on) {
  playing = on;
  $("#pause span").textContent = on ? "Pause" : "Play";
}

const KEYS = {
  arrowleft: () => answer("first"),
  1: () => answer("first"),
  arrowright: () => answer("second"),
  2: () => answer("second"),
  t: () => answer("tie"),
  s: () => answer("skip"),
  u: undo,
  " ": () => play(!playing),
};

addEventListener("keydown", (event) => {
  const action = KEYS[event.key.toLowerCase()];
  if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target.matches("input, select, summary")) return; // These have their own use for keys.
  event.preventDefault();
  if (!event.repeat) action();
});
// After a control is used with the mouse, the keys go back to answering.
for (const control of [$("#scrub"), $("summary")]) control.onpointerup = () => control.blur();
$("#speed").onchange = () => $("#speed").blur();
for (const button of document.querySelectorAll("[data-answer]")) {
  button.onclick = () => answer(button.dataset.answer);
}
$("#undo").onclick = undo;
$("#pause").onclick = () => play(!playing);
$("#scrub").oninput = () => {
  play(false);
  position = Number($("#scrub").value);
};
addEventListener("resize", () => (painted = null));

try {
  setup = await call("/api/setup");
  $("#name").textContent = setup.name;
  document.title = `Label ${setup.name}`;
  for (const picture of document.querySelectorAll(".picture")) picture.hidden = !setup.pictures;
  listChannels();
  await request("/api/pair");
  requestAnimationFrame((now) => animate(now, now));
} catch (error) {
  notify(error.message);
}
