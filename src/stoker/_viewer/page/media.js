// How one image, sound, matrix or table is drawn, and the list of a run's hardest examples.
"use strict";

const MATRIX_WITH_NUMBERS = 20;
const compactCount = new Intl.NumberFormat("en-US", { notation: "compact" });

async function imageView({ source: src, caption, shape: [height, width] }, name) {
  const picture = (attributes) =>
    // Smoothing would blur a small image's pixels, and only smoothing shrinks a large one well.
    make(Math.max(height, width) <= 420 ? "img.pixels" : "img", { src, ...attributes });
  const image = picture({ alt: caption || name });
  await image.decode().catch(() => {}); // The image before it stays until then, without a flash.
  const enlarge = () => {
    const words = [caption, `${name}, ${width} × ${height} pixels`].filter(Boolean);
    const dialog = make(
      "dialog.enlarged",
      { onclick: () => dialog.close(), onclose: () => dialog.remove(), "aria-label": name },
      picture({ alt: "" }),
      words.map((line) => make("p", {}, line)),
    );
    document.body.appendChild(dialog).showModal();
  };
  return make("button.plain.picture", { onclick: enlarge, title: "Enlarge" }, image);
}

const audioView = ({ source: src }, name) =>
  make("audio", { src, controls: "", preload: "metadata", "aria-label": name });

function tableView({ columns, rows, numeric, shape }, name) {
  const row = (kind, cells) =>
    make("tr", {}, ...cells.map((cell, n) => make(numeric[n] ? `${kind}.number` : kind, {}, cell)));
  const rest = shape[0] - rows.length;
  return make(
    "div.scroller.cells",
    { tabindex: 0, role: "group", "aria-label": name },
    make(
      "table",
      {},
      make("thead", {}, row("th", columns)),
      make("tbody", {}, ...rows.map((cells) => row("td", cells))),
    ),
    rest > 0 && make("p.muted", {}, `Not shown: ${plural(rest, "more row")}. log.media() has all.`),
  );
}

function matrixView({ rows, labels: [down, across] }, name) {
  const numbers = rows.flat().filter(isNumber);
  const largest = numbers.reduce((most, value) => Math.max(most, Math.abs(value)), 0) || 1;
  const isCounts = numbers.every((value) => Number.isInteger(value) && value >= 0);
  // Under a square root, a few mistakes show beside a confusion matrix's diagonal.
  const strength = (value) => (isNumber(value) ? (Math.abs(value) / largest) ** (isCounts ? 0.5 : 1) : 1);
  const color = (value) => (isNumber(value) ? (value < 0 ? [194, 80, 12] : [40, 96, 220]) : [214, 20, 140]);
  const text = (value, digits) =>
    !isNumber(value) || Number.isInteger(value) ? String(value) : shortNumber(value, digits);
  const describe = (pointer, i, j) => {
    const total = isCounts && rows[i].filter(isNumber).reduce((sum, value) => sum + value, 0);
    const share = total && isNumber(rows[i][j]) && ((100 * rows[i][j]) / total).toFixed(1);
    showTooltip(pointer, [
      make("div", {}, "row ", make("b", {}, down[i]), ", column ", make("b", {}, across[j])),
      make("div", {}, text(rows[i][j], 6), share ? make("span.muted", {}, ` · ${share}% of the row`) : null),
    ]);
  };
  const pointing = (point) => ({
    onpointermove: point,
    onpointerup: point,
    onpointerleave: ({ pointerType }) => pointerType === "touch" || hideTooltip(),
    "aria-label": name,
  });

  if (Math.max(down.length, across.length) > MATRIX_WITH_NUMBERS) {
    const point = (pointer) => {
      const box = canvas.getBoundingClientRect();
      const i = Math.floor(((pointer.clientY - box.top) / box.height) * down.length);
      const j = Math.floor(((pointer.clientX - box.left) / box.width) * across.length);
      if (rows[i]?.[j] !== undefined) describe(pointer, i, j);
    };
    const size = { width: across.length, height: down.length, role: "img" };
    const canvas = make("canvas.pixels", { ...size, ...pointing(point) });
    canvas.style.setProperty("--ratio", Math.min(4, Math.max(0.25, size.width / size.height)));
    const image = new ImageData(size.width, size.height);
    rows.flat().forEach((value, n) => image.data.set([...color(value), 255 * strength(value)], 4 * n));
    canvas.getContext("2d").putImageData(image, 0, 0);
    const smallest = numbers.reduce((least, value) => Math.min(least, value), Infinity);
    const shades = [...(smallest < 0 ? [-largest] : []), 0, largest].map(
      (end) => `rgb(${color(end).join(" ")} / ${strength(end)})`,
    );
    const scale = [
      `${down.length} × ${across.length}`,
      make("span", {}, smallest < 0 ? text(-largest, 3) : "0"),
      make("i", { style: `background:linear-gradient(90deg, ${shades})` }),
      text(largest, 3),
    ];
    return make("div.wide-matrix", {}, canvas, make("p.muted", {}, scale));
  }

  const point = (pointer) => {
    const cell = pointer.target.closest("tbody td");
    if (cell) describe(pointer, cell.parentNode.sectionRowIndex, cell.cellIndex - 1);
    else hideTooltip();
  };
  const heading = (scope) => (label) => make("th", { scope, title: label }, make("span", {}, label));
  const cell = (value) =>
    make(
      strength(value) > 0.7 ? "td.strong" : value ? "td" : "td.muted",
      { style: `background:rgb(${color(value).join(" ")} / ${strength(value).toFixed(3)})` },
      // Counts of pixels or tokens would not fit.
      isCounts && isNumber(value) && value >= 1e4 && value < 1e15
        ? compactCount.format(value)
        : text(value, 2).replace("Infinity", "∞"),
    );
  const table = make(
    across.some((label) => label.length > 3) ? "table.upright" : "table",
    pointing(point),
    make("thead", {}, make("tr", {}, make("td"), across.map(heading("col")))),
    make("tbody", {}, ...rows.map((row, i) => make("tr", {}, heading("row")(down[i]), row.map(cell)))),
  );
  return make("div.matrix", { style: `--columns:${across.length}` }, table);
}

const MEDIA_VIEWS = { image: imageView, audio: audioView, matrix: matrixView, table: tableView };

function hardestCard(run) {
  const { hardest, hardest_title: title } = run.detail;
  // The title says if the losses are older than the run, as in a fork without a monitor.
  const extent = title.replace("Hardest examples", `the worst ${hardest.length}`);
  const hasClasses = hardest.some(({ label }) => label != null);
  const worst = Math.max(0, ...hardest.map(({ loss }) => loss).filter(isNumber)) || 1;
  const row = ({ index, loss, label, predicted }) =>
    make(
      "tr",
      {},
      make("td.number", {}, String(index)),
      hasClasses && [label, predicted].map((one) => make("td.number", {}, String(one ?? ""))),
      make("td.number", {}, formatNumber(loss)),
      make(
        "td.meter",
        {},
        make("i", {
          style: `width:${isNumber(loss) ? Math.max(0, (100 * loss) / worst) : 100}%;color:var(--${run.color})`,
        }),
      ),
    );
  const headings = ["index", ...(hasClasses ? ["label", "predicted"] : []), "mean loss"];
  return make(
    "div.card",
    {},
    make("div.bar", {}, make("h3", {}, runLabel(run)), make("span.muted", {}, extent)),
    make(
      "div.scroller.cells",
      { tabindex: 0, role: "group", "aria-label": `Hardest examples of ${run.name}` },
      make(
        "table",
        {},
        make("thead", {}, make("tr", {}, headings.map((one) => make("th.number", {}, one)), make("th"))),
        make("tbody", {}, hardest.map(row)),
      ),
    ),
  );
}

function drawHardest() {
  const runs = shown.filter((run) => run.detail.hardest.length);
  showPanel("#hardest", firstRuns(runs, RUNS_SIDE_BY_SIDE).map(hardestCard));
}
