// The profile's page. Its data is what `hotrow profile --json` prints, with `panels` and `sweep`.
const study = JSON.parse(byId("data").textContent);
const { model, sweep, matrices, measured } = study;
const slider = byId("vram");
const hasGpu = sweep.length > 0;
const matrixNames = { // in the order in which a layer runs them
  delta_in: "DeltaNet in", delta_out: "DeltaNet out", mamba_in: "Mamba in", mamba_out: "Mamba out",
  convolution_in: "Conv in", convolution_out: "Conv out", latent_in: "Latent in", qkv: "QKV", attention_out: "Attn out",
  gate_up: "FFN gate, up", down: "FFN down", shared_gate_up: "Shared gate, up", shared_down: "Shared down",
  embedding_gate: "Embedding gate", embedding_down: "Embedding down", neurons: "Neurons",
};
const matrixOrder = Object.keys(matrixNames);
const names = { ...matrixNames, experts: "Experts", all: "All" };
let shownMatrix = study.panels[0].matrix;

const percent = (share, digits = 0) => (share === undefined ? "–" : `${(100 * share).toFixed(digits)}%`);
const figure = (value) => value.toFixed(value < 10 ? 2 : value < 100 ? 1 : 0);
const count = (value) => value.toLocaleString("en-US");
const unitFor = (size) => [[2 ** 30, "GiB"], [2 ** 20, "MiB"]].find(([unit]) => size >= unit) ?? [2 ** 10, "KiB"];
const bytesApart = (size) => (size === 0 ? ["0", "B"] : [figure(size / unitFor(size)[0]), unitFor(size)[1]]);
const bytes = (size) => bytesApart(size).join(" ");
const rate = (outcome) => outcome.predicted_tok_s;
const speed = (outcome) => figure(rate(outcome));
const gain = (outcome) => `${(rate(outcome) / rate(study.cpu_only)).toFixed(1)}×`;
const step = () => (hasGpu ? sweep[slider.valueAsNumber] : { split: study.cpu_only });
const hottestQuarter = (matrix) => matrix.coverage[(matrix.coverage.length - 1) / 4];
const say = (id, ...sentences) => (byId(id).textContent = sentences.filter(Boolean).join(" "));

function showHeader() {
  document.title = `${model.name} · hotrow profile`;
  say("name", model.name);
  say("verdict", study.verdict);
  const [unit, letter] = model.parameters < 1e9 ? [1e6, "M"] : [1e9, "B"];
  const facts = [
    `${+(model.parameters / unit).toPrecision(3)}${letter} parameters`,
    `${model.layers} layers`,
    model.experts > 0 && `${model.experts_used} of ${model.experts} experts`,
    `${bytes(model.bytes)} ${model.weights === "exact" ? "of source weights" : model.weights}`,
    measured ? `measured on ${count(measured.tokens)} tokens of ${measured.text}` : "planned only, with no text run",
  ];
  say("facts", facts.filter(Boolean).join(" · "));
  byId("assumptions").append(...study.assumptions.map((text) => element("li", "", text)));
  const cpu = study.cpu.measured ? `${study.cpu.name}, ${study.cpu.threads} threads` : "as given";
  say("made", `CPU: ${cpu}; its products read ${figure(study.cpu.product_gb_s)} GB/s. Made by hotrow ${study.hotrow}.`);
}

function showTiles() {
  const { split } = step(), { cpu_bytes_per_token: cpu, gpu_bytes_per_token: gpu } = split;
  const tile = (title, [value, unit = ""], detail) => element("div", "tile",
    element("p", "", title), element("strong", "", value, element("small", "", unit)), element("p", "", detail));
  byId("tiles").replaceChildren(
    split.fits
      ? tile("Predicted speed", [speed(split), "tok/s"],
        gpu > 0 ? `${gain(split)} the CPU, with ${study.gpu.name}` : "on the CPU alone")
      : tile("Predicted speed", ["Too big"], `for ${bytes(study.ram_bytes)} of RAM`),
    tile("Reads from the GPU", [percent(gpu / (cpu + gpu))], `using ${bytes(split.vram_bytes)} of VRAM`),
    tile("CPU reads per token", bytesApart(cpu), `from ${bytes(split.host_bytes)} of RAM`),
    tile(measured ? "Weights skipped" : "Weights skipped, assumed", [percent(matrices.all.skipped)],
      `${study.bits_read_per_weight.toFixed(2)} bits read per active weight`),
  );
}

function mapFigure(panel, height, colours) {
  const whole = panel.rows === 1; // a matrix that every token reads all of
  const levels = panel.cells.map((strip) =>
    (strip.repeat(whole ? 192 : 1).match(/../g) ?? []).map((digits) => parseInt(digits, 16)));
  const onGpu = (layer, cell) => {
    const placed = hasGpu ? panel.on_gpu[slider.valueAsNumber][layer] : 0;
    if (typeof placed === "string") return (parseInt(placed[cell >> 2], 16) >> (cell & 3)) & 1;
    return (cell + 0.5) / levels[layer].length < placed;
  };
  const unit = { experts: "experts", neurons: "neurons", down: "neuron rows" }[panel.matrix] ?? "rows";
  const plane = { coarse: "Coarse plane · ", fine: "Fine plane · " }[panel.plane] ?? "";
  const title = whole ? "Every token reads all of it" : `${plane}${count(panel.rows)} ${unit}`;
  const canvas = element("canvas", "");
  canvas.setAttribute("role", "img");
  canvas.setAttribute("aria-label", `Heat map of layers. ${title}`);
  explainOnHover(canvas, (x, y) => {
    const layer = Math.floor(y * levels.length), cell = Math.floor(x * levels[layer].length);
    const level = levels[layer][cell];
    if (level === undefined) return `Layer ${layer} has no ${unit} of this kind`;
    const which = unit === "experts" ? `, expert ${cell}` : `, ${unit} near rank ${count(Math.floor(x * panel.rows))}`;
    const state = `read by ${percent(level / 255)} of tokens, on the ${onGpu(layer, cell) ? "GPU" : "CPU"}`;
    return `Layer ${layer}${whole ? "" : which}: ${Number.isNaN(level) ? "not stored" : state}`;
  });
  const paint = () => paintStrips(canvas, levels.map((strip) => strip.length), height, (layer, cell) =>
    colours[onGpu(layer, cell) || !hasGpu ? "hot" : "cold"][levels[layer][cell]] ?? null);
  return { node: element("figure", "", element("figcaption", "", title), canvas), paint };
}

function showMaps() {
  const height = Math.min(model.layers * 28, Math.max(innerWidth < 720 ? 220 : 290, 3 * model.layers));
  const colours = { hot: palette("hot"), cold: palette("cold") };
  const panels = study.panels.filter((panel) => panel.matrix === shownMatrix);
  const figures = panels.map((panel) => mapFigure(panel, height, colours));
  const labels = ["0", "layer", `${model.layers - 1}`].map((text) => element("span", "", text));
  byId("maps").replaceChildren(element("div", "layers", ...labels), ...figures.map(({ node }) => node));
  for (const { paint } of figures) paint();
  for (const tab of byId("tabs").children) tab.setAttribute("aria-pressed", tab.value === shownMatrix);

  const ramp = (title, name) => element("span", "", element("b", "", title), " never read",
    painted("ramp", `linear-gradient(90deg, ${css(name).split(" ")})`), "always");
  const ramps = hasGpu ? [ramp("On the GPU", "hot"), ramp("On the CPU", "cold")] : [ramp("", "hot")];
  byId("map-key").replaceChildren(...ramps);
  say("map-note", !measured && "No text was run: this heat is assumed.", {
    experts: "Each cell is one expert. The router picks a few for each token, and the GPU holds the favourites.",
    neurons: "Each layer's neurons, hottest first. A predictor picks those that will fire, and the rest are not read.",
  }[shownMatrix] ?? (panels[0].plane
    ? "Rows are stored hottest first, with 2 to 8 bits. A token skips a row, reads it coarsely, or adds its " +
      "fine plane. Fine rows that are left blank are not stored."
    : "These weights run as they are stored, with nothing skipped."));
}

function showSpeed() {
  const most = sweep.at(-1).budget_bytes, [unit, unitName] = unitFor(most / 2);
  const curve = (kind) => sweep.map((at) => [at.budget_bytes / unit, rate(at[kind])]);
  const rates = sweep.flatMap((at) => [rate(at.split), rate(at.whole_layers)]);
  const plot = new Plot(byId("speed"), {
    title: "Predicted tokens a second against VRAM",
    legend: [["gpu", "hotrow, tok/s (log scale)"], ["plain", "same file, whole layers"]],
    x: linearAxis(most / unit, String), xTitle: `VRAM budget, ${unitName}`,
    y: logAxis(Math.min(...rates), Math.max(...rates), String),
  });
  const { budget_bytes: budget, split, whole_layers: whole } = step();
  plot.line(curve("whole_layers"), "plain", { width: 2, dashed: true });
  plot.line(curve("split"), "gpu", { filled: true });
  plot.dot(budget / unit, rate(whole), "plain");
  plot.dot(budget / unit, rate(split), "gpu", `${speed(split)} tok/s`);
  plot.explain((along) => {
    const at = closest(sweep, (point) => point.budget_bytes - along * most);
    return `${bytes(at.budget_bytes)}: ${speed(at.split)} tok/s, or ${speed(at.whole_layers)} by whole layers`;
  });
  say("speed-note", !split.fits && `These speeds need ${bytes(split.host_bytes)} of free RAM.`,
    `With ${bytes(budget)} on ${study.gpu.name} (${count(study.gpu.gb_s)} GB/s): ${speed(split)} tok/s,`,
    `against ${speed(whole)} by whole layers and ${speed(study.cpu_only)} on the CPU alone.`,
    study.experts_by_layer && `At ${bytes(study.gpu.budget_bytes)}, as --n-cpu-moe splits: ${speed(study.experts_by_layer)}.`,
    `At the end of a context of ${count(study.context)}: ${figure(split.predicted_deep_tok_s)}.`,
    `With drafts: ${figure(split.predicted_drafted_tok_s)}.`,
    study.parallel > 1 && `${study.parallel} clients together: ${figure(split.predicted_parallel_tok_s)}.`,
    `Prompts: ${figure(split.predicted_prefill_tok_s)}.`);
}

function showSplit() {
  const { gpu_share_by_layer: shares, split } = step();
  const ticks = linearAxis(shares.length, String).ticks.filter((tick) => Number.isInteger(tick) && tick < model.layers);
  const plot = new Plot(byId("split"), {
    title: "The GPU's share of each layer's reads",
    legend: [["gpu", "read by the GPU"], ["cpu", "read by the CPU"]],
    x: { ticks, label: String, place: (layer) => (layer + 0.5) / shares.length },
    y: linearAxis(1, percent), xTitle: "layer, then the head",
  });
  shares.forEach((share, layer) => {
    plot.box(layer - 0.42, layer + 0.42, 0, share, "gpu");
    plot.box(layer - 0.42, layer + 0.42, share, 1, "cpu");
  });
  plot.explain((along) => {
    const layer = Math.floor(along * shares.length);
    return `${layer === model.layers ? "The head" : `Layer ${layer}`}: ${percent(shares[layer])} by the GPU`;
  });
  say("split-note", `The GPU leads ${split.layers_led_by_gpu} of ${model.layers} layers. Where both have rows, they work`,
    `at the same time. The head is on the ${split.head_on_gpu ? "GPU" : "CPU"}.`);
}

function showCoverage() {
  const present = matrixOrder.filter((name) => name in matrices), steps = matrices.all.coverage.length - 1;
  const curve = (name) => matrices[name].coverage.map((covered, index) => [index / steps, covered]);
  const plot = new Plot(byId("coverage"), {
    title: "The share of reads that the hottest bytes cover",
    legend: [["gpu", "All"], ...present.map((name) => [name, names[name]])],
    x: linearAxis(1, percent), y: linearAxis(1, percent), xTitle: "share of the layers' bytes, hottest first",
  });
  const quarter = hottestQuarter(matrices.all);
  plot.line([[0, 0], [1, 1]], "plain", { width: 1, dashed: true });
  for (const name of present) plot.line(curve(name), name, { width: 1.3 });
  plot.line(curve("all"), "gpu", { width: 3, filled: true });
  plot.dot(0.25, quarter, "gpu", percent(quarter));
  plot.explain((along) => {
    const [spent, covered] = curve("all")[Math.round(along * steps)];
    return `The hottest ${percent(spent)} of the bytes get ${percent(covered)} of the reads`;
  });
  say("coverage-note", `The hottest quarter of the weights gets ${percent(quarter)} of the reads.`,
    "The dashed line is a model in which nothing is hotter than anything else.");
}

function showQuality() {
  if (!study.quality) {
    const hasDial = model.weights === "packed" || "neurons" in matrices;
    const why = !hasDial ? "this model has no threshold to turn" : measured ? "--kl-tokens was 0" : "no text was run";
    return say("quality-note", `Not measured: ${why}.`);
  }
  const { points, reference, tokens } = study.quality, used = points.find((point) => point.in_use);
  const klOf = (point) => Math.max(1e-5, point.kl);
  const x = logAxis(Math.min(...points.map(klOf)), Math.max(...points.map(klOf)), String);
  const plot = new Plot(byId("quality"), {
    title: "Predicted tokens a second against KL divergence",
    legend: [["cpu", "tok/s on the CPU alone"], ["gpu", "in use"]],
    x, y: linearAxis(Math.max(...points.map(rate)), String, true), xTitle: "KL divergence (log scale); lower is better",
  });
  plot.line(points.map((point) => [klOf(point), rate(point)]), "cpu", { filled: true });
  for (const point of points) plot.dot(klOf(point), rate(point), "cpu");
  plot.dot(klOf(used), rate(used), "gpu", `KL ${used.kl.toFixed(3)}`);
  plot.explain((along) => {
    const at = closest(points, (point) => x.place(klOf(point)) - along);
    const setting = "lambda" in at ? `λ ${at.lambda.toPrecision(2)}` : `Threshold shifted by ${at.threshold_shift}`;
    return `${setting}: KL ${at.kl.toFixed(4)}, ${at.bits_read_per_weight.toFixed(2)} bits read, ${speed(at)} tok/s`;
  });
  say("quality-note", `KL is measured from ${reference}, on ${count(tokens)} tokens, at ${points.length} thresholds for`,
    `skipping. As it runs, the best token is the same ${percent(used.top1)} of the time.`);
}

function showCards() {
  const alone = { name: "CPU alone", split: study.cpu_only };
  const ranked = [...study.cards, alone].sort((a, b) => rate(b.split) - rate(a.split));
  for (const card of ranked) {
    const bar = element("i", card === alone ? "bar cpu" : "bar");
    bar.style.width = percent(rate(card.split) / rate(ranked[0].split), 2);
    byId("cards").append(
      element(card.name === study.gpu.name ? "b" : "span", "", card.name),
      element("span", "soft number", card === alone ? "" : `${card.size_bytes / 2 ** 30} GB`),
      element("span", "", bar),
      element("b", "number", card.split.fits ? speed(card.split) : "too big"),
      element("span", "soft number", gain(card.split)),
    );
  }
}

function showMatrices() {
  const chosen = byId("layer").value, rows = chosen === "" ? matrices : study.layers[chosen];
  const columns = [
    ["Stored", "stored_bytes", bytes],
    ["Read per token", "bytes_per_token", bytes],
    ["Skipped", "skipped", percent],
    ["Hottest 25% get", "coverage", (coverage) => percent(hottestQuarter({ coverage }))],
    ["Fine rows read", "fine_read", percent],
    ["Energy read", "energy_read", (share) => percent(share, 2)],
    ["Recall", "recall", (share) => percent(share, 1)],
    ["Precision", "precision", (share) => percent(share, 1)],
  ].filter(([, key]) => key in matrices.all);
  const row = (className, tag, texts) => element("tr", className, ...texts.map((text) => element(tag, "", text)));
  byId("matrices").replaceChildren(
    row("", "th", ["Matrix", ...columns.map(([title]) => title)]),
    ...[...matrixOrder, "all"].filter((name) => name in rows).map((name) =>
      row(name, "td", [names[name], ...columns.map(([, key, format]) => format(rows[name][key]))])),
  );
  say("matrices-note",
    "recall" in matrices.all && "Recall and precision compare the predictor's picks with the neurons that truly fire.",
    "energy_read" in matrices.all && "Packed rows are chosen by their true coefficients, so there is no guess to " +
      "score: energy is the share of the squared coefficients that is in the rows read.",
    model.experts > 0 && "The router is part of the model, so it cannot be wrong; experts left out count as skipped.");
}

function showBudget() {
  showTiles();
  showMaps();
  if (!hasGpu) return;
  say("budget", bytes(step().budget_bytes));
  slider.setAttribute("aria-valuetext", bytes(step().budget_bytes));
  slider.style.setProperty("--filled", percent(slider.valueAsNumber / (sweep.length - 1), 1));
  showSpeed();
  showSplit();
}

function draw() {
  showBudget();
  showCoverage();
  showQuality();
}

function start() {
  for (const matrix of new Set(study.panels.map((panel) => panel.matrix))) {
    const tab = byId("tabs").appendChild(element("button", "", names[matrix]));
    tab.value = matrix;
    tab.onclick = () => {
      shownMatrix = matrix;
      showMaps();
    };
  }
  const layers = study.layers.map((_, layer) => new Option(`Layer ${layer}`, layer));
  byId("layer").append(new Option("All layers", ""), ...layers);
  byId("layer").onchange = showMatrices;
  for (const id of ["dial", "speed-panel", "split-panel", "cards-panel"]) byId(id).hidden = !hasGpu;
  if (hasGpu) {
    const wanted = study.gpu.budget_bytes || sweep.at(-1).budget_bytes / 3;
    slider.max = sweep.length - 1;
    slider.value = sweep.findLastIndex((at) => at.budget_bytes <= wanted);
    slider.oninput = showBudget;
    showCards();
  }
  byId("quality-label").hidden = !study.quality;
  byId("pair").classList.toggle("no-quality", !study.quality);
  showHeader();
  showMatrices();
  draw();
  addEventListener("resize", draw);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
}
start();
