
// The panel beside the chat: each device's share, and a map with a row for each layer.

const byId = id => document.getElementById(id);
let shownLayers = [];

function formatBytes(bytes) {
  return bytes < 2 ** 20 ? `${(bytes / 2 ** 10).toFixed(0)} KiB` : `${(bytes / 2 ** 20).toFixed(1)} MiB`;
}

function drawMap() {
  const canvas = byId("map"), scale = devicePixelRatio;
  canvas.width = canvas.clientWidth * scale;
  canvas.height = canvas.clientHeight * scale;
  const pen = canvas.getContext("2d"), style = getComputedStyle(canvas);
  const [cpu, gpu] = ["--cpu", "--gpu"].map(name => style.getPropertyValue(name));
  const height = canvas.height / shownLayers.length;
  shownLayers.forEach((layer, row) => {
    const width = canvas.width / layer.on_gpu.length, gap = width > 4 ? 1 : 0;
    layer.on_gpu.forEach((onGpu, cell) => {
      pen.globalAlpha = 0.1 + 0.9 * (layer.heat[cell] ?? 0) / 100;
      pen.fillStyle = onGpu >= 50 ? gpu : cpu;
      pen.fillRect(cell * width, row * height, width - gap, height - 1);
    });
  });
}

function describeCell(event) {
  const { clientWidth, clientHeight } = event.target;
  const layer = shownLayers[Math.floor(event.offsetY / clientHeight * shownLayers.length)];
  const cell = Math.floor(event.offsetX / clientWidth * layer?.on_gpu.length), heat = layer?.heat[cell];
  if (layer?.on_gpu[cell] === undefined) return;
  const what = layer.experts ? `expert ${cell}` : `band ${cell + 1} of ${layer.on_gpu.length}`;
  const use = heat === undefined ? "no reads counted" : layer.experts ? `used by ${heat}% of tokens` : `${heat}% read`;
  byId("cell").textContent = `Layer ${layer.index}, ${what}: ${use}, ${layer.on_gpu[cell]}% on the GPU`;
}

function showActivity(activity) {
  const bytes = activity.cpu_bytes + activity.gpu_bytes, onGpu = Math.round(100 * activity.gpu_bytes / bytes) || 0;
  byId("model").textContent = activity.model;
  byId("share").classList.toggle("measured", bytes > 0);
  byId("gpu-share").style.width = `${onGpu}%`;
  byId("reads").textContent =
    bytes > 0 ? `${formatBytes(bytes)}: GPU ${onGpu}%, CPU ${100 - onGpu}%` : "Nothing yet. Send a message.";
  shownLayers = activity.layers.map((layer, index) => ({ ...layer, index })).filter(layer => layer.on_gpu.length);
  byId("map-title").textContent = shownLayers.some(layer => layer.experts) ? "Experts, by layer" : "FFN rows, by layer";
  drawMap();
  const lines = activity.devices.flatMap(line => [element("dt", [line.topic]), element("dd", [line.text])]);
  const text = lines.map(line => line.textContent).join("");
  if (byId("devices").textContent !== text) byId("devices").replaceChildren(...lines);  // or a selection would be lost
}

byId("map").addEventListener("pointermove", describeCell);
addEventListener("resize", drawMap);
