// Every player is drawn at once, so that all are there in print. Those out of view rest.
import { make } from "./elements.js";
import { Player } from "./player.js";

const setup = JSON.parse(document.querySelector("#setup").textContent);
const players = new Map();

const watcher = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) players.get(target).visible = isIntersecting;
});

// A player has its own panels. Those that its clip opens come first.
function panelsFor({ opened = [] }) {
  const isOpened = ({ kind, columns }) => kind !== "path" && columns.some((column) => opened.includes(column));
  const panels = setup.panels.map((panel) => ({ ...panel, shown: panel.shown || isOpened(panel) }));
  return [...panels.filter(isOpened), ...panels.filter((panel) => !isOpened(panel))];
}

for (const element of document.querySelectorAll(".player")) {
  const clips = JSON.parse(element.querySelector("script").textContent);
  const stage = make("div", { className: "clips" });
  const bar = make("div", { className: "playback" });
  element.append(stage, bar);
  const overview = setup.overview && "overview" in element.dataset;
  const player = new Player(stage, bar, { ...setup, overview, panels: panelsFor(clips[0]) });
  players.set(element, player);
  watcher.observe(element);
  player.show(clips);
}
