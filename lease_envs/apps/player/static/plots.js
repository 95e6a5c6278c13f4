// A trend plot of a clip, as a figure. It comes with `paint`, which moves it to a step.
import { atStep, make, makeSvg } from "./elements.js";
import { Scale, extremes, roundTicks } from "./scales.js";

export const SIZE = 1000;
export const COLOURS = 4;
const ALIKE = 3; // The greatest ratio between ranges of like size.

export function panelName(panel, channels) {
  const names = panel.columns.map((column) => channels[column].key);
  return panel.kind === "gap" ? names[0] : names.join(", ");
}

export function line(points, className) {
  return makeSvg("polyline", { points: points.join(" "), class: className });
}

export function legend(entries) {
  return entries.map(([name, className]) => make("small", { className: `key ${className}`, dir: "auto" }, name));
}

// The same angle, within half a turn of `near`.
export function nearest(angle, near, turn) {
  return turn ? angle - turn * Math.round((angle - near) / turn) : angle;
}

// An angle goes on past a full turn, instead of jumping back. It ends within half a turn of `near`.
function unwrapped(series, turn, near) {
  const whole = [];
  for (const angle of series) whole.push(nearest(angle, whole.at(-1) ?? angle, turn));
  const shift = nearest(whole.at(-1), near, turn) - whole.at(-1);
  return whole.map((angle) => angle + shift);
}

// The heading in which logged episodes usually end, if this column is a heading that has one.
function usualHeading(column, view) {
  return view.movers.find(({ heading }) => heading === column)?.end?.heading ?? null;
}

// The lines of a panel, from one episode's values. A loop's second line is its set point.
export function linesOf(values, panel, view) {
  const lines = panel.columns.map((column) => {
    const { turn } = view.channels[column];
    const near = usualHeading(column, view) ?? view.clips[0].values[column].at(-1);
    return turn ? unwrapped(values[column], turn, near) : values[column];
  });
  if (panel.kind !== "gap") return lines;
  const [measured, setpoint] = lines;
  const { target, turn } = view.channels[panel.columns[0]];
  const wanted = (index) => (setpoint ? atStep(setpoint, index, measured) : target);
  return [measured, measured.map((value, index) => nearest(wanted(index), value, turn))];
}

// Every value that a panel draws, in all the clips in view.
export function valuesOf(panel, view) {
  const episodes = view.clips.flatMap((clip) => (clip.baseline ? [clip.values, clip.baseline] : [clip.values]));
  return episodes.flatMap((values) => linesOf(values, panel, view).flat());
}

// The points of a line that lasts `length` steps, in a plot as wide as the longest clip.
export function pointsOf(series, length, scale, view) {
  const width = (SIZE * (length - 1)) / Math.max(view.steps - 1, 1);
  const across = (index) => (width * index) / Math.max(series.length - 1, 1);
  return series.map((value, index) => [across(index).toFixed(1), (SIZE * (1 - scale.share(value))).toFixed(1)]);
}

function meanGap([measured, wanted]) {
  return measured.reduce((sum, value, index) => sum + Math.abs(value - wanted[index]), 0) / measured.length;
}

// Loops of one unit and like size get equally wide scales, so that their gaps can be compared.
function sharedSpan(channel, view) {
  const isAlike = ({ unit, span }) => unit === channel.unit && span < ALIKE * channel.span && channel.span < ALIKE * span;
  const loops = view.panels.filter(({ kind, columns }) => kind === "gap" && isAlike(view.channels[columns[0]]));
  const ends = loops.map((panel) => extremes(valuesOf(panel, view)));
  return Math.max(0, ...ends.map(([least, most]) => most - least));
}

// `view` holds the channels, the panels, movers and clips in view, and the steps of the longest.
export function trend(clip, panel, view) {
  const channels = panel.columns.map((column) => view.channels[column]);
  const { unit, span, limits, target } = channels[0];
  const isGap = panel.kind === "gap";
  const usual = [usualHeading(panel.columns[0], view)].filter((heading) => heading !== null);
  const scale = new Scale([...valuesOf(panel, view), ...usual], span, isGap ? sharedSpan(channels[0], view) : 0);
  const points = (series, length = clip.length) => pointsOf(series, length, scale, view);
  const level = (value, className) => line(points([value, value], view.steps), className);
  const own = linesOf(clip.values, panel, view);
  const logged = clip.baseline && linesOf(clip.baseline, panel, view);
  const styles = isGap ? ["colour0", "setpoint"] : own.map((_, index) => `colour${index % COLOURS}`);

  const drawing = makeSvg("svg", { viewBox: `0 0 ${SIZE} ${SIZE}`, preserveAspectRatio: "none" });
  if (isGap) {
    const outline = [...points(own[0]), ...points(own[1]).reverse()];
    drawing.append(makeSvg("polygon", { points: outline.join(" "), class: "gap" }));
  }
  drawing.append(...limits.filter((value) => value >= scale.low && value <= scale.high).map((value) => level(value, "limit")));
  drawing.append(...usual.map((value) => level(value, "setpoint")));
  if (logged) drawing.append(line(points(logged[0], clip.baselineLength), "baseline"));
  drawing.append(...own.map((series, index) => line(points(series), styles[index])));

  const withUnit = (text) => `${text} ${unit}`.trim();
  const isRetitled = panel.title && !channels[0].key.startsWith(panel.title);
  const caption = make("figcaption", {}, make("span", { dir: "auto" }, isRetitled ? panel.title : panelName(panel, view.channels)));
  const names = channels.map(({ key }) => key);
  if (isGap) caption.append(...legend([[names[1] ?? withUnit(`set point ${target}`), "setpoint"]]));
  else if (own.length > 1) caption.append(...legend(names.map((name, index) => [name, styles[index]])));
  caption.append(...legend(usual.map(() => ["usual end", "setpoint"])));
  const gapOf = (lines) => withUnit(scale.written(meanGap(lines), 1));
  if (isGap) caption.append(make("b", {}, `mean gap ${gapOf(own)}`));
  if (isGap && logged) caption.append(make("b", { className: "baseline" }, `logged ${gapOf(logged)}`));
  const reading = make("output", { ariaLive: "off" });
  caption.append(reading);
  const cursor = make("div", { className: "cursor" });
  const ends = [scale.low, scale.high].map((end) => make("small", {}, scale.written(end)));
  const plot = make("div", { className: "plot" }, make("div", { className: "scale" }, ...ends), make("div", {}, drawing, cursor));
  return {
    figure: make("figure", { className: `panel-${panel.kind}` }, caption, plot),
    paint(step) {
      reading.textContent = withUnit(scale.written(atStep(own[0], step, clip), 2));
      cursor.style.left = `${(100 * step) / Math.max(view.steps - 1, 1)}%`;
    },
  };
}

// `seconds` is the time of one step, if the logs say.
export function timeAxis(steps, seconds) {
  const duration = (steps - 1) * (seconds ?? 1);
  const times = roundTicks(0, duration).filter((time) => seconds || Number.isInteger(time));
  const ticks = times.map((time) => {
    const tick = make("small", {}, String(time));
    tick.style.left = `${(100 * time) / (duration || 1)}%`;
    return tick;
  });
  return make("div", { className: "time" }, make("small", {}, seconds ? "s" : "step"), make("div", {}, ...ticks));
}
