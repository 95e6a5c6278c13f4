// The labelling page. Whatever a user wrote reaches the page through textContent or value only.
import { Player, make } from "/player/player.js";

const SEEN_MS = 350; // An answer that comes sooner than this was meant for the clips before.
const NOTICE_MS = 4000;
const $ = (selector) => document.querySelector(selector);

let setup, player;
let asked = null; // The pair or the clip in view, as the server sent it.
let waiting = false, seeing, fading;
// This tab's name and its answers. They outlast a reload, and undo takes back nothing else.
let tab;

function notify(text, passing = false) {
  clearTimeout(fading);
  $("#notice").textContent = text;
  $("#notice").hidden = !text;
  if (passing) fading = setTimeout(() => notify(""), NOTICE_MS);
}

function remember() {
  sessionStorage.setItem(setup.session, JSON.stringify(tab));
  for (const button of document.querySelectorAll(".undo")) button.disabled = !tab.answered.length;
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
  if (waiting) return;
  clearTimeout(seeing);
  document.body.ariaBusy = waiting = true;
  try {
    const query = new URLSearchParams({ session: setup.session, camera: $("#camera").value });
    const reply = await call(`${route}?${query}`, body);
    notify("");
    then(reply);
    remember();
    await show(reply);
  } catch (error) {
    notify(error.message);
  }
  waiting = false;
  seeing = setTimeout(() => (document.body.ariaBusy = false), SEEN_MS);
}

function answer(given) {
  if (!asked || document.body.ariaBusy === "true") return;
  const body = { [setup.asks]: asked, [setup.answers]: given, tab: tab.name };
  request("/api/answer", body, ({ own }) => {
    if (own) tab.answered.push(body);
    else notify("That already had an answer, which was kept.", true);
  });
}

function undo() {
  if (!tab.answered.length) return notify("This tab has given no answer to take back.", true);
  request("/api/undo", tab.answered.at(-1), ({ removed }) => {
    tab.answered.pop();
    const said = removed ? "Your answer was taken back." : "Nothing was taken back: that answer is no longer in the file.";
    notify(said, true);
  });
}

async function show(reply) {
  asked = null; // Until the new clips are in view, there is nothing to answer.
  await player.show(reply.clips);
  asked = reply[setup.asks];
  if (!asked) notify(reply.problem ?? "Everything in this data has been answered.");
  if (!reply.status) return;
  const { labels, earlier, ties, skips, advice, evidence } = reply.status;
  const parts = [earlier && `${earlier} from the build`, ties && `${ties} tied`, `${skips} skipped`];
  $("#count").textContent = labels;
  $("#tally").textContent = parts.filter(Boolean).join(", ");
  $("#advice").textContent = advice;
  $("#accuracy").textContent = evidence;
}

function listChannels() {
  // Choices made on the page last for as long as the command line's stay the same.
  const memory = JSON.stringify([setup.name, setup.channels]);
  if ((setup.camera || !setup.pictures) && !setup.channels.some((channel) => channel.shown)) {
    for (const index of setup.main) setup.channels[index].shown = true;
  }
  setup.channels = JSON.parse(localStorage.getItem(memory)) ?? setup.channels;
  for (const channel of setup.channels) {
    const { key } = channel;
    const box = make("input", { type: "checkbox", checked: channel.shown, ariaLabel: `Plot ${key}` });
    const title = make("input", { type: "text", value: channel.title, placeholder: key, title: key });
    const oninput = () => {
      Object.assign(channel, { shown: box.checked, title: title.value });
      localStorage.setItem(memory, JSON.stringify(setup.channels));
      player.layOut();
    };
    $("#channels").append(make("div", { oninput }, box, title));
  }
}

function listen() {
  const actions = new Map([[" ", () => player.toggle()]]);
  for (const button of document.querySelectorAll(`[data-mode=${setup.mode}] button`)) {
    const action = button.dataset.answer ? () => answer(button.dataset.answer) : undo;
    button.onclick = (event) => event.detail > 1 || action(); // A double click counts once.
    for (const key of button.dataset.keys.split(" ")) actions.set(key, action);
  }
  // The arrows answer, unless Tab has led to a slider or a menu, which then needs them itself.
  let tabbed = false;
  addEventListener("pointerdown", ({ target }) => {
    tabbed = false;
    if (!target.closest("details")) $("details").open = false;
  });
  addEventListener("keydown", (event) => {
    const { key, target } = event;
    tabbed ||= key === "Tab";
    if (key === "Escape" || (key === "Enter" && target.type === "text")) {
      $("details").open = false;
      target.blur();
    }
    if (event.ctrlKey || event.metaKey || event.altKey || target.type === "text") return;
    if (key === "Enter" && event.repeat) return event.preventDefault();
    const own = key === " " ? "button, summary, select, [type=checkbox]" : key.startsWith("Arrow") && "select, [type=range]";
    const action = actions.get(key.toLowerCase());
    if (!action || (tabbed && own && target.matches(own))) return;
    event.preventDefault();
    if (!tabbed) target.blur?.(); // Some browsers would press it when the key comes up.
    if (!event.repeat) action();
  });
  $("#camera").onchange = () => asked && request("/api/show", { [setup.asks]: asked });
}

try {
  setup = await call("/api/setup");
  tab = JSON.parse(sessionStorage.getItem(setup.session)) ?? { name: String(Math.random()), answered: [] };
  $("#name").textContent = setup.name;
  $("#note").textContent = setup.note;
  document.title = `Label ${setup.name}`;
  for (const part of document.querySelectorAll("[data-mode]")) part.hidden = part.dataset.mode !== setup.mode;
  $("#camera").append(...setup.cameras.map((value) => make("option", { value, selected: value === setup.camera }, value)));
  $("#camera").hidden = setup.cameras.length < 2;
  player = new Player($(".clips"), $(".playback"), setup);
  listChannels();
  listen();
  await request("/api/pair");
} catch (error) {
  notify(error.message);
}
