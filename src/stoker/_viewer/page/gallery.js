// A card for each media key: the chosen runs side by side, under one slider of steps.
"use strict";

const RUNS_SIDE_BY_SIDE = 8;
const ITEMS_KEPT = 200;
const ITEM_BYTES_KEPT = 1e8;
const keptItems = new Map(); // the least recently used first

function keepItem(id, entry) {
  keptItems.delete(id);
  keptItems.set(id, entry);
  let bytes = [...keptItems.values()].reduce((sum, { size }) => sum + size, 0);
  for (const [oldest, { size }] of keptItems) {
    if (oldest === id || (keptItems.size <= ITEMS_KEPT && bytes <= ITEM_BYTES_KEPT)) break;
    keptItems.delete(oldest);
    bytes -= size;
  }
  return entry;
}

/** The `element` and `caption` of one run's value. A live run's are not fetched again and again. */
async function loadItem(run, key, index, place) {
  const step = index.steps[place];
  const id = JSON.stringify([run.name, key, step, index.ids[place] ?? run.stamp]);
  if (keptItems.has(id)) return keepItem(id, keptItems.get(id));
  const item =
    index.items?.[place] ?? (await source.ask("item", run, { key, first: step, last: step }));
  if (item.error) return { element: absence(item.error) };
  // During an outage, the answer is the last known one.
  if (item.step !== step) return { element: absence("The server does not answer.") };
  const element = await MEDIA_VIEWS[item.kind](item, `${key}, ${run.name}, step ${count(step)}`);
  element.dataset.item = id;
  const size = item.source?.length ?? 8 * item.shape[0] * item.shape[1];
  return keepItem(id, { element, size, caption: item.caption, kind: item.kind });
}

const absence = (words) => make("p.absent.muted", {}, words);
const keyOfPosition = (entry) => entry.slice(entry.indexOf(":") + 1);

class GalleryCard {
  constructor(key) {
    this.key = key;
    this.steps = [];
    this.slider = make("input", { type: "range", min: 0, "aria-label": `Step of ${key}` });
    this.slider.oninput = () => {
      this.dragged = this.steps[this.slider.value];
      this.draw();
    };
    this.slider.onchange = () => this.settle();
    this.position = make("output.muted");
    this.figures = make("div.figures");
    this.footnote = make("p.footnote.muted");
    this.element = make(
      "div.card.gallery",
      { "data-key": key },
      make("div.bar", {}, make("h3", { title: key }, key), this.position, this.slider),
      this.figures,
      this.footnote,
    );
    this.sight = new IntersectionObserver(
      (entries) => {
        this.inSight = entries.at(-1).isIntersecting;
        if (this.stale) this.draw();
      },
      { rootMargin: "400px" },
    );
    this.sight.observe(this.element);
  }

  /** Only the end of a drag goes into the address. At its right end, it follows a live run. */
  settle() {
    const others = view.at.filter((entry) => keyOfPosition(entry) !== this.key);
    const step = this.steps[this.slider.value];
    this.dragged = undefined;
    changeView({ at: step === this.steps.at(-1) ? others : [...others, `${step}:${this.key}`] });
  }

  /** One drawing at a time, so that a quick drag asks only for the steps that it can show. */
  async draw(evenOutOfSight = false) {
    this.stale = !this.inSight && !evenOutOfSight;
    this.element.ariaBusy = true;
    if (this.stale) return;
    this.isWanted = true;
    await (this.drawing ??= this.drawWhileWanted());
  }

  async drawWhileWanted() {
    try {
      while (this.isWanted) {
        this.isWanted = false;
        await this.drawOnce();
      }
      this.element.ariaBusy = false;
    } finally {
      this.drawing = null;
    }
  }

  async drawOnce() {
    const { key, slider } = this;
    const all = shown.filter((run) => run.detail.media.includes(key));
    const runs = firstRuns(all, RUNS_SIDE_BY_SIDE);
    const indices = await Promise.all(runs.map((run) => source.ask("steps", run, { key })));
    this.steps = unique(indices.flatMap((index) => index.steps ?? [])).sort((a, b) => a - b);
    const asked = this.dragged ?? parseInt(view.at.find((entry) => keyOfPosition(entry) === key));
    const lastUpTo = (steps, step) => firstAtLeast(steps, step + 1, (one) => one) - 1;
    const chosen = Math.max(0, lastUpTo(this.steps, Number.isNaN(asked) ? Infinity : asked));
    const step = this.steps[chosen];
    slider.max = this.steps.length - 1;
    slider.value = chosen;
    slider.hidden = this.steps.length < 2;
    slider.ariaValueText = step === undefined ? "" : `step ${count(step)}`;

    const figure = async (run, index) => {
      const place = index.error ? -1 : lastUpTo(index.steps, step);
      const { element, caption, kind } =
        place < 0
          ? { element: absence(index.error ?? `The first is at step ${count(index.steps[0])}.`) }
          : await loadItem(run, key, index, place);
      const isEarlier = place >= 0 && index.steps[place] !== step;
      const label = [
        shown.length > 1 && runLabel(run),
        isEarlier && make("span.muted", {}, `step ${count(index.steps[place])}`),
      ];
      return { kind, parts: [make("div.owner", {}, label), element, make("figcaption", {}, caption)] };
    };
    const drawn = await Promise.all(runs.map((run, n) => figure(run, indices[n])));
    // The figures stay, so that a sound plays on and a table keeps its place in a live run.
    while (this.figures.children.length > drawn.length) this.figures.lastChild.remove();
    drawn.forEach(({ parts }, n) =>
      fill(this.figures.children[n] ?? this.figures.appendChild(make("figure")), parts),
    );
    this.element.dataset.kind = drawn.find(({ kind }) => kind)?.kind ?? this.element.dataset.kind;
    this.element.style.setProperty("--runs", runs.length);
    fill(this.position, [slider.ariaValueText]);
    const thinned = indices.find((index) => index.total > index.steps?.length);
    fill(this.footnote, [
      all.length > runs.length && `These are ${runs.length} of ${all.length} runs. `,
      thinned && `This report holds ${thinned.steps.length} of ${count(thinned.total)} steps.`,
    ]);
  }

  remove() {
    this.sight.disconnect();
    this.element.remove();
  }
}

const galleryGrid = new CardGrid($("#galleries"), (key) => new GalleryCard(key));

function drawMedia() {
  const keys = unique(shown.flatMap((run) => run.detail.media)).sort(byText);
  $("#media").hidden = !keys.length;
  drawHardest();
  return Promise.all([galleryGrid.show(keys), drawHistograms()]);
}
