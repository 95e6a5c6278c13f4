// Painting one step of a clip: the robot or the user's image, and the plots.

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

export function paintPicture(canvas, clip, step, [sceneWidth, sceneHeight, background]) {
  canvas.style.aspectRatio = `${sceneWidth} / ${sceneHeight}`;
  const { pen, width, height } = sized(canvas);
  pen.fillStyle = background;
  pen.fillRect(0, 0, width, height);
  if (clip.images) {
    const image = clip.images[step];
    const scale = Math.min(width / image.width, height / image.height);
    const [w, h] = [image.width * scale, image.height * scale];
    pen.drawImage(image, (width - w) / 2, (height - h) / 2, w, h);
    return;
  }
  pen.scale(width / sceneWidth, height / sceneHeight);
  for (const [colour, radius, points] of clip.shapes[step]) {
    pen.fillStyle = pen.strokeStyle = colour;
    trace(pen, [...points, points[0]]);
    pen.fill();
    pen.lineWidth = 2 * radius;
    if (radius) pen.stroke();
  }
}

export const short = (value) => String(Number(value.toPrecision(4)));

// `both` holds this channel's values in the two clips, so that they share one scale.
export function paintPlot(canvas, values, both, step) {
  const { pen, width, height } = sized(canvas);
  const [low, high] = [Math.min(...both), Math.max(...both)];
  const point = (value, i) => [
    50 + (i / Math.max(values.length - 1, 1)) * (width - 60),
    height - 10 - (high > low ? (value - low) / (high - low) : 0.5) * (height - 20),
  ];
  pen.fillStyle = "#5b6878";
  pen.font = "11px system-ui, sans-serif";
  pen.fillText(short(high), 5, 14, 42);
  pen.fillText(short(low), 5, height - 6, 42);
  const [x, y] = point(values[step], step);
  pen.strokeStyle = "#d5dbe3";
  trace(pen, [[x, 0], [x, height]]);
  pen.stroke();
  pen.fillStyle = pen.strokeStyle = "#2b62b0";
  pen.lineWidth = 2;
  trace(pen, values.map(point));
  pen.stroke();
  pen.beginPath();
  pen.arc(x, y, 4, 0, 2 * Math.PI);
  pen.fill();
}
