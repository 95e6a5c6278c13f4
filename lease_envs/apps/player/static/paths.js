// The paths of a clip, seen from above. Every clip has the same frame: the area of the whole logs.
import { atStep, make, makeSvg } from "./elements.js";
import { COLOURS, SIZE, legend, line } from "./plots.js";
import { Scale, extremes, roundTicks } from "./scales.js";

const ROOM = 1.08; // The frame is this much wider than the logs' area.
const MARGIN = { left: 190, bottom: 150, other: 20 }; // For the axes, in the units of SIZE.
const ARROW = "M 0 0 H 120 M 88 -22 L 120 0 L 88 22";

// A square with one scale for both axes.
class Frame {
  constructor(movers, channels) {
    const ranges = ["x", "y"].map((axis) => extremes(movers.flatMap((mover) => channels[mover[axis]].ends)));
    this.side = ROOM * Math.max(...ranges.map(([least, most]) => most - least)) || 1;
    [this.left, this.bottom] = ranges.map(([least, most]) => (least + most - this.side) / 2);
  }

  point(x, y) {
    return [(SIZE * (x - this.left)) / this.side, SIZE * (1 - (y - this.bottom) / this.side)];
  }

  axes(across, up) {
    const text = (x, y, className, words) => makeSvg("text", { x, y, class: className }, String(words));
    const columns = roundTicks(this.left, this.left + this.side).flatMap((value) => {
      const [x] = this.point(value, 0);
      return [line([[x, 0], [x, SIZE]], "grid"), text(x, SIZE + 62, "across", value)];
    });
    const rows = roundTicks(this.bottom, this.bottom + this.side).flatMap((value) => {
      const [, y] = this.point(0, value);
      return [line([[0, y], [SIZE, y]], "grid"), text(-14, y + 18, "up", value)];
    });
    const upright = makeSvg("g", { transform: "rotate(-90)" }, text(-SIZE / 2, 50 - MARGIN.left, "across", up));
    return [...columns, ...rows, text(SIZE / 2, SIZE + 132, "across", across), upright];
  }
}

// An angle of 0 points along x, and a growing one turns towards y.
function pose([x, y], heading, turn) {
  return `translate(${x} ${y}) rotate(${turn ? (-360 * heading) / turn : 0})`;
}

function usualEnd({ end }, frame, turn, style) {
  const radius = Math.max((SIZE * end.radius) / frame.side, 36);
  const mark = makeSvg("g", { class: `end ${style}`, transform: pose(frame.point(end.x, end.y), end.heading, turn) });
  mark.append(makeSvg("circle", { r: radius }));
  if (end.heading !== null) mark.append(makeSvg("path", { d: ARROW }));
  return mark;
}

export function path(clip, panel, view) {
  const frame = new Frame(panel.movers, view.channels);
  const name = (column) => view.channels[column].key;
  const area = makeSvg("svg", { width: SIZE, height: SIZE, class: "inside" });
  const caption = make("figcaption", {}, make("span", { dir: "auto" }, panel.title || "From above"));

  const painters = panel.movers.map((mover, index) => {
    const style = `colour${index % COLOURS}`;
    const turn = view.channels[mover.heading]?.turn;
    const track = (values) => values[mover.x].map((x, step) => frame.point(x, values[mover.y][step]));
    const points = track(clip.values);
    const [cx, cy] = points[0];
    const marker = makeSvg("g", { class: `mover ${style}` }, makeSvg("circle", { r: 18, class: "filled" }));
    if (turn) marker.append(makeSvg("path", { d: ARROW }));
    if (mover.end) area.prepend(usualEnd(mover, frame, turn, style));
    if (clip.baseline) area.append(line(track(clip.baseline), "baseline"));
    area.append(line(points, style), makeSvg("circle", { cx, cy, r: 12, class: style }), marker);

    caption.append(...legend([[`${name(mover.x)}, ${name(mover.y)}`, style]]));
    if (mover.end) {
      const distance = Math.hypot(...["x", "y"].map((axis) => clip.values[mover[axis]].at(-1) - mover.end[axis]));
      const written = `${new Scale([0, frame.side], 0).written(distance, 1)} ${view.channels[mover.x].unit}`.trim();
      caption.append(make("b", { className: style }, `ends ${written} from ◌, its usual end`));
    }
    const heading = (step) => turn && atStep(clip.values[mover.heading], step, clip);
    return (step) => marker.setAttribute("transform", pose(atStep(points, step, clip), heading(step), turn));
  });

  const { left, bottom, other } = MARGIN;
  const drawing = makeSvg("svg", { viewBox: `${-left} ${-other} ${SIZE + left + other} ${SIZE + bottom + other}` });
  const titles = ["x", "y"].map((axis) => {
    const { key, unit } = view.channels[panel.movers[0][axis]];
    return panel.movers.length > 1 ? axis + (unit && ` (${unit})`) : key;
  });
  drawing.append(makeSvg("rect", { width: SIZE, height: SIZE }), ...frame.axes(...titles), area);
  return {
    figure: make("figure", { className: "panel-path" }, caption, make("div", { className: "area" }, drawing)),
    paint: (step) => painters.forEach((paint) => paint(step)),
  };
}
