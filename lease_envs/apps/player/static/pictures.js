// A clip's video, or its robot.
import { atStep, make } from "./elements.js";

const SHARPNESS = 2; // Pixels of the canvas for each of a scene's units.

function load(src) {
  return new Promise((resolve, reject) => {
    const image = make("img", { src, onload: () => resolve(image), onerror: reject });
  });
}

export async function picturesOf(clip) {
  return clip.shapes ?? (clip.images && Promise.all(clip.images.map(load)));
}

function paintImage(canvas, image) {
  canvas.width = image.naturalWidth;
  canvas.height = image.naturalHeight;
  canvas.getContext("2d").drawImage(image, 0, 0);
}

function paintShapes(canvas, shapes, [width, height, background]) {
  canvas.width = SHARPNESS * width;
  canvas.height = SHARPNESS * height;
  const pen = canvas.getContext("2d");
  pen.scale(SHARPNESS, SHARPNESS);
  pen.lineCap = "round";
  pen.lineJoin = "round";
  pen.fillStyle = background;
  pen.roundRect(0, 0, width, height, 8);
  pen.fill();
  pen.clip();
  for (const [colour, radius, points] of shapes) {
    pen.fillStyle = colour;
    pen.strokeStyle = colour;
    pen.lineWidth = 2 * radius;
    pen.beginPath();
    for (const [x, y] of [...points, points[0]]) pen.lineTo(x, y);
    pen.fill();
    if (radius) pen.stroke();
  }
}

export function screen(clip, scene) {
  const canvas = make("canvas", { className: "picture" });
  const paintOne = clip.shapes ? paintShapes : paintImage;
  return {
    figure: make("div", { className: "screen" }, canvas),
    paint: (step) => paintOne(canvas, atStep(clip.pictures, step, clip), scene),
  };
}
