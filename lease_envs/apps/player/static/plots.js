// A panel of a clip as a figure. Each comes with `paint`, which moves it to a step.
import { atStep, make, makeSvg } from "./elements.js";
import { Scale, extremes, timeTicks } from "./scales.js";

const SIZE = 1000;
const COLOURS = 4;
const ALIKE = 3; // The greatest ratio between ranges of like size.

export function panelName(panel, channels) {
  const names = panel.columns.map((column) => channels[column].key);
  return panel.kind === "gap" ? names[0] : names.join(", ");
}

function seriesOf(clips, columns) {
  const episodes = clips.flatMap((clip) => (clip.baseline ? [clip.values, clip.baseline] : [clip.values]));
  return episodes.flatMap((values) => columns.flatMap((column) => values[column]));
}

function line(points, className) {
  return makeSvg("polyline", { points: points.join(" "), class: className });
}

function meanGap([measured, wanted], turn) {
  const gaps = measured.map((value, index) => Math.abs(value - wanted[index]));
  const shortest = turn ? gaps.map((gap) => Math.min(gap % turn, turn - (gap % turn))) : gaps;
  return shortest.reduce((a, b) => a + b) / gaps.length;
}

function legend(entries) {
  return entries.map(([name, className]) => make("small", { className: `key ${className}`, dir: "auto" }, name));
}

// Loops of one unit and like size get equally wide scales, so that their gaps can be compared.
function sharedSpan(channel, view) {
  const isAlike = ({ unit, span }) => unit === channel.unit && span < ALIKE * channel.span && channel.span < ALIKE * span;
  const loops = view.panels.filter(({ kind, columns }) => kind === "gap" && isAlike(view.channels[columns[0]]));
  const ends = loops.map(({ columns }) => extremes(seriesOf(view.clips, columns)));
  return Math.max(0, ...ends.map(([least, most]) => most - least));
}

// `view` holds the channels, the panels and clips in view, and the steps of the longest.
export function trend(clip, panel, view) {
  const channels = panel.columns.map((column) => view.channels[column]);
  const { unit, span, limits, turn } = channels[0];
  const values = seriesOf(view.clips, panel.columns);
  const isGap = panel.kind === "gap";
  const scale = new Scale(values, span, isGap ? sharedSpan(channels[0], view) : 0);
  const height = (value) => (SIZE * (1 - scale.share(value))).toFixed(1);
  const points = (series, length = clip.length) => {
    const width = (SIZE * (length - 1)) / Math.max(view.steps - 1, 1);
    return series.map((value, index) => [((width * index) / Math.max(series.length - 1, 1)).toFixed(1), height(value)]);
  };
  const own = panel.columns.map((column) => clip.values[column]);
  const styles = isGap ? ["colour0", "setpoint"] : own.map((_, index) => `colour${index % COLOURS}`);

  const drawing = makeSvg("svg", { viewBox: `0 0 ${SIZE} ${SIZE}`, preserveAspectRatio: "none" });
  if (isGap) {
    const outline = [...points(own[0]), ...points(own[1]).reverse()];
    drawing.append(makeSvg("polygon", { points: outline.join(" "), class: "gap" }));
  }
  for (const limit of limits.filter((value) => value >= scale.low && value <= scale.high)) {
    drawing.append(line(points([limit, limit], view.steps), "limit"));
  }
  if (clip.baseline) drawing.append(line(points(clip.baseline[panel.columns[0]], clip.baselineLength), "baseline"));
  drawing.append(...own.map((series, index) => line(points(series), styles[index])));

  const title = panel.title || panelName(panel, view.channels);
  const withUnit = (text) => `${text} ${unit}`.trim();
  const caption = make("figcaption", {}, make("span", { dir: "auto" }, title));
  if (own.length > 1) {
    caption.append(...legend(channels.map(({ key }, index) => [key, styles[index]]).slice(isGap ? 1 : 0)));
  }
  const gapOf = (episode) => withUnit(scale.written(meanGap(panel.columns.map((column) => episode[column]), turn), 1));
  if (isGap) caption.append(make("b", {}, `mean gap ${gapOf(clip.values)}`));
  if (isGap && clip.baseline) caption.append(make("b", { className: "baseline" }, `logged ${gapOf(clip.baseline)}`));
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

// Seen from above, with one scale for both axes.
export function path(clip, panel, view) {
  const xs = panel.columns.filter((_, index) => index % 2 === 0);
  const ys = panel.columns.filter((_, index) => index % 2 === 1);
  const [across, up] = [xs, ys].map((columns) => new Scale(seriesOf(view.clips, columns), view.channels[columns[0]].span));
  const side = 1.08 * Math.max(across.high - across.low, up.high - up.low);
  const offset = (value, scale) => (SIZE * (value - (scale.low + scale.high) / 2)) / side;
  const track = (values, index) =>
    values[xs[index]].map((x, step) => [SIZE / 2 + offset(x, across), SIZE / 2 - offset(values[ys[index]][step], up)]);

  const drawing = makeSvg("svg", { viewBox: `0 0 ${SIZE} ${SIZE}` }, makeSvg("rect", { width: SIZE, height: SIZE }));
  const movers = xs.map((_, index) => {
    const style = `colour${index % COLOURS}`;
    const points = track(clip.values, index);
    const [cx, cy] = points[0];
    const dot = makeSvg("circle", { r: 18, class: `${style} filled` });
    if (clip.baseline) drawing.append(line(track(clip.baseline, index), "baseline"));
    drawing.append(line(points, style), makeSvg("circle", { cx, cy, r: 12, class: style }), dot);
    return { points, dot, entry: [`${view.channels[xs[index]].key}, ${view.channels[ys[index]].key}`, style] };
  });
  const width = `${across.written(side)} ${view.channels[xs[0]].unit}`.trim();
  const caption = make("figcaption", {}, make("span", { dir: "auto" }, panel.title || "From above"));
  caption.append(...legend(movers.map(({ entry }) => entry)), make("small", {}, `${width} wide`));
  return {
    figure: make("figure", { className: "panel-path" }, caption, make("div", { className: "area" }, drawing)),
    paint(step) {
      for (const { points, dot } of movers) {
        const [x, y] = atStep(points, step, clip);
        dot.setAttribute("cx", x);
        dot.setAttribute("cy", y);
      }
    },
  };
}

// `seconds` is the time of one step, if the logs say.
export function timeAxis(steps, seconds) {
  const duration = (steps - 1) * (seconds ?? 1);
  const times = timeTicks(duration).filter((time) => seconds || Number.isInteger(time));
  const ticks = times.map((time) => {
    const tick = make("small", {}, String(time));
    tick.style.left = `${(100 * time) / (duration || 1)}%`;
    return tick;
  });
  return make("div", { className: "time" }, make("small", {}, seconds ? "s" : "step"), make("div", {}, ...ticks));
}
