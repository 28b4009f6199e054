// The zoomable spectrogram, with its axes, overview and cursor. Its `layer` draws on it and may handle drags.

import { h, observeSize, prepareCanvas } from "../dom.js";
import { clamp, computeTicks, formatClock, formatHertz, formatShortHertz } from "../format.js";
import { Player } from "./player.js";
import { Tiles } from "./tiles.js";

const AXIS_WIDTH_PX = 44;
const RULER_HEIGHT_PX = 24;
const LANE_HEIGHT_PX = 34;
const DRAG_THRESHOLD_PX = 3; // A shorter movement is a click.
const INITIAL_DURATION_S = 30; // Events of a tenth of a second are still visible.
const OVERVIEW_COLUMNS = 400; // Two tiles.
const MIN_VISIBLE_WINDOWS = 8; // The closest zoom in time, in FFT windows.
const MIN_VISIBLE_HEIGHT = 1 / 24; // The closest zoom in frequency.
const TIME_STEPS_S = [
  0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200,
];
const LOG_MARKS_HZ = [10, 100, 1e3, 1e4, 1e5].flatMap((decade) => [decade, 2 * decade, 5 * decade]);
const AXIS_COLOUR = "#93a1b5";
const ZONE_CURSORS = { axis: "ns-resize", ruler: "grab" };

/** The visible range is seconds [start, end] and heights [low, high]. */
export class Viewer extends EventTarget {
  #isFrameRequested = false;
  #pointer = null;
  #followsPlayback = true;

  constructor(info, signal, channel = info.channel) {
    super();
    Object.assign(this, { info, signal, layer: null, low: 0, high: 1, start: 0 });
    const initialDurationS = innerWidth < 700 ? INITIAL_DURATION_S / 3 : INITIAL_DURATION_S;
    this.end = info.duration_s <= 1.5 * INITIAL_DURATION_S ? info.duration_s : initialDurationS;
    this.canvas = h("canvas.spectrogram", { role: "img", "aria-label": `Spectrogram of ${info.path}` });
    this.overview = h("canvas.overview", { role: "img", "aria-label": "The whole recording; drag to move through it" });
    this.player = new Player(info, signal, () => this.draw());
    this.setChannel(channel);
    observeSize(this.canvas, signal, () => this.draw());
    this.canvas.addEventListener("wheel", (event) => this.#handleWheel(event), { passive: false });
    this.canvas.ondblclick = (event) => event.offsetX < AXIS_WIDTH_PX && this.#setBand(0, 1);
    this.canvas.onpointerdown = (event) =>
      this.#trackDrag(this.canvas, event, this.#createDragHandler(this.#locate(event)));
    this.canvas.onpointermove = (event) => this.#setPointer(this.#locate(event));
    this.canvas.onpointerleave = () => this.#setPointer(null);
    this.overview.onpointerdown = (event) => {
      const onMove = ({ x }) => this.centreOn(((x - AXIS_WIDTH_PX) / this.box.width) * info.duration_s);
      onMove(this.#locate(event));
      this.#trackDrag(this.overview, event, { onMove });
    };
  }

  setChannel(channel) {
    const { isFlattened = true, isLogarithmic = false } = this.tiles ?? {};
    const tiles = new Tiles(this.info, this.signal, () => this.draw(), channel);
    this.tiles = Object.assign(tiles, { isFlattened, isLogarithmic });
    this.player.pause();
    const fitBand = ({ usedBandFraction }) =>
      this.#setBand(0, usedBandFraction < 0.7 ? tiles.getHeight((1.1 * usedBandFraction * this.info.rate_hz) / 2) : 1);
    tiles.loadOverview(OVERVIEW_COLUMNS).then(fitBand, (error) => {
      tiles.error = error.message;
      this.draw();
    });
  }

  /** The visible channel as a job's `channel`: a logger's name for it, its number, or null if it is the default. */
  get selectedChannel() {
    const { channel } = this.tiles;
    if (this.info.channel_names.length > 1) return this.info.channel_names[channel - 1];
    return channel === this.info.channel ? null : channel;
  }

  /** Sets the tiles' style, and keeps the same frequencies in view. */
  setStyle(style) {
    const rangeHz = [this.low && this.tiles.getFrequency(this.low), this.tiles.getFrequency(this.high)];
    this.tiles.setStyle(style);
    const [low, high] = rangeHz.map((hz) => clamp(this.tiles.getHeight(hz), 0, 1));
    this.#setBand(low, Math.max(high - low, MIN_VISIBLE_HEIGHT));
  }

  /** The spectrogram's rectangle on the canvas, with the `lane` for labels below it. */
  get box() {
    const width = this.canvas.clientWidth - AXIS_WIDTH_PX;
    const height = this.canvas.clientHeight - RULER_HEIGHT_PX - LANE_HEIGHT_PX;
    const lane = { y: RULER_HEIGHT_PX + height + 6, height: LANE_HEIGHT_PX - 12 };
    return { x: AXIS_WIDTH_PX, y: RULER_HEIGHT_PX, width, height, lane };
  }

  /** The visible duration in seconds. */
  get duration() {
    return this.end - this.start;
  }

  /** The time and frequency under the pointer, as text. */
  get readout() {
    const { zone, seconds, height } = this.#pointer ?? {};
    return zone === "picture" ? `${formatClock(seconds, 2)} · ${formatHertz(this.tiles.getFrequency(height))}` : "";
  }

  getX(seconds) {
    return AXIS_WIDTH_PX + ((seconds - this.start) / this.duration) * this.box.width;
  }

  setRange(start, duration = this.duration) {
    const clampedDuration = this.#clampDuration(duration);
    this.start = clamp(start, 0, this.info.duration_s - clampedDuration);
    this.end = this.start + clampedDuration;
    this.#followsPlayback = this.start <= this.player.position && this.player.position <= this.end;
    this.draw();
  }

  centreOn(seconds, duration = this.duration) {
    this.setRange(seconds - duration / 2, duration);
  }

  /** Brings a span into view, at a zoom at which its edges are clear. */
  reveal({ start, end }) {
    const duration = clamp(this.duration, 1.5 * (end - start), 40 * (end - start));
    const isVisible = start >= this.start + 0.02 * duration && end <= this.end - 0.02 * duration;
    if (duration !== this.duration || !isVisible) this.centreOn((start + end) / 2, duration);
  }

  /** Multiplies the visible duration by `factor`, keeping `anchorS` fixed: by default the cursor, if it is visible. */
  zoom(factor, anchorS) {
    const { position } = this.player;
    anchorS ??= this.start < position && position < this.end ? position : this.start + this.duration / 2;
    const duration = this.#clampDuration(this.duration * factor);
    this.setRange(anchorS - ((anchorS - this.start) * duration) / this.duration, duration);
  }

  play(start, end = this.info.duration_s) {
    this.#followsPlayback = true;
    return this.player.play(start, end, { channel: this.tiles.channel, gain_db: this.tiles.listeningGainDb });
  }

  togglePlayback() {
    if (this.player.isPlaying) return this.player.pause();
    const { position } = this.player;
    const canResume = this.start <= position && position <= this.end && position < this.info.duration_s - 0.01;
    return this.play(canResume ? position : this.start);
  }

  /** Requests a redraw on the next animation frame. */
  draw() {
    if (this.#isFrameRequested || this.signal.aborted) return;
    this.#isFrameRequested = true;
    requestAnimationFrame(() => {
      this.#isFrameRequested = false;
      if (this.canvas.clientWidth > AXIS_WIDTH_PX) this.#drawFrame();
    });
  }

  #clampDuration(duration) {
    return Math.min(
      this.info.duration_s,
      Math.max(duration, (MIN_VISIBLE_WINDOWS * this.info.window) / this.info.rate_hz),
    );
  }

  #setBand(low, size) {
    this.low = clamp(low, 0, 1 - size);
    this.high = this.low + size;
    this.draw();
  }

  #drawFrame() {
    const context = prepareCanvas(this.canvas);
    const { box } = this;
    const { position, isPlaying } = this.player;
    if (isPlaying && this.#followsPlayback && (position > this.end || position < this.start))
      this.setRange(position - 0.05 * this.duration);
    const level = this.tiles.selectLevel(this.duration / Math.min(box.width, 2000));
    this.isSampled = level > this.info.whole_level;
    this.#drawAxes(context, box);
    context.save();
    context.beginPath();
    context.rect(box.x, 0, box.width, this.canvas.clientHeight);
    context.clip();
    this.canvas.setAttribute("aria-busy", !this.tiles.draw(context, box, this, level));
    this.layer?.draw(context, box);
    context.fillStyle = "#fff";
    context.fillRect(this.getX(position) - 0.75, RULER_HEIGHT_PX - 6, 1.5, box.height + 6);
    context.restore();
    this.#drawOverview(position);
    this.dispatchEvent(new Event("draw"));
    if (isPlaying) this.draw();
  }

  #drawAxes(context, box) {
    context.fillStyle = AXIS_COLOUR;
    const { step, marks } = computeTicks(this.start, this.end, box.width / 85, TIME_STEPS_S);
    const decimals = Math.max(0, Math.ceil(-Math.log10(step)));
    for (const seconds of marks.filter((mark) => this.getX(mark) < box.x + box.width - 30)) {
      context.fillRect(Math.round(this.getX(seconds)), RULER_HEIGHT_PX - 15, 1, 12);
      context.fillText(formatClock(seconds, decimals), this.getX(seconds) + 5, RULER_HEIGHT_PX - 10);
    }
    const lowHz = this.tiles.getFrequency(this.low);
    const highHz = this.tiles.getFrequency(this.high);
    const marksHz =
      this.tiles.isLogarithmic && highHz > 8 * lowHz
        ? LOG_MARKS_HZ
        : computeTicks(lowHz, highHz, box.height / 40).marks;
    const bottom = box.y + box.height;
    context.textAlign = "right";
    for (const hz of marksHz) {
      const y = box.y + (box.height * (this.high - this.tiles.getHeight(hz))) / (this.high - this.low);
      if (y > box.y + 8 && y <= bottom)
        context.fillText(formatShortHertz(hz), AXIS_WIDTH_PX - 7, Math.min(y, bottom - 5));
    }
    context.fillText("Hz", AXIS_WIDTH_PX - 7, RULER_HEIGHT_PX - 10);
    context.textAlign = "left";
  }

  #drawOverview(positionS) {
    const context = prepareCanvas(this.overview);
    const box = { x: AXIS_WIDTH_PX, y: 1, width: this.box.width, height: this.overview.clientHeight - 2 };
    const getX = (seconds) => box.x + (seconds / this.info.duration_s) * box.width;
    this.tiles.draw(context, box, { start: 0, end: this.info.duration_s, low: this.low, high: this.high });
    const width = Math.max(4, getX(this.end) - getX(this.start));
    const left = Math.min(getX(this.start), box.x + box.width - width);
    context.fillStyle = "#10182688";
    context.fillRect(box.x, box.y, left - box.x, box.height);
    context.fillRect(left + width, box.y, box.width, box.height);
    this.layer?.drawOverview(context, box, getX);
    Object.assign(context, { strokeStyle: "#fff", lineWidth: 1.5, fillStyle: "#fff" });
    context.strokeRect(left + 0.75, box.y, width - 1.5, box.height);
    context.fillRect(getX(positionS), box.y, 1, box.height);
    Object.assign(context, { fillStyle: AXIS_COLOUR, textAlign: "right" });
    context.fillText("All", box.x - 7, box.height / 2 + 2);
    context.textAlign = "left";
  }

  /** Returns a pointer event's position in pixels, `seconds` and `height`, its `zone`, and its `tolerancePx`. */
  #locate(event) {
    const bounds = this.canvas.getBoundingClientRect();
    const { box } = this;
    const x = event.clientX - bounds.left;
    const y = event.clientY - bounds.top;
    const seconds = clamp(this.start + ((x - box.x) / box.width) * this.duration, 0, this.info.duration_s);
    const height = this.high - ((y - box.y) / box.height) * (this.high - this.low);
    let zone = y > box.y + box.height ? "lane" : "picture";
    if (x < box.x) zone = "axis";
    else if (y < box.y) zone = "ruler";
    return { x, y, seconds, height, zone, tolerancePx: event.pointerType === "touch" ? 14 : 6 };
  }

  #setPointer(pointer) {
    this.#pointer = pointer;
    if (pointer) this.canvas.style.cursor = ZONE_CURSORS[pointer.zone] ?? this.layer?.getCursor?.(pointer) ?? "grab";
    this.dispatchEvent(new Event("draw"));
  }

  /** Returns the handler for a drag from `origin`, with any of `onMove`, `onDrop`, `onClick` and `onCancel`. */
  #createDragHandler(origin) {
    const { start, low, high, box } = this;
    if (origin.zone === "axis")
      return { onMove: ({ y }) => this.#setBand(low + ((y - origin.y) / box.height) * (high - low), high - low) };
    const layerHandler = origin.zone === "ruler" ? null : this.layer?.createDragHandler?.(origin);
    const onMove = ({ x }) => this.setRange(start - ((x - origin.x) / box.width) * this.duration);
    const onClick = () => {
      layerHandler?.onClick();
      if (this.player.isPlaying) this.play(origin.seconds);
      else this.player.seek(origin.seconds);
    };
    return { onMove, ...layerHandler, onClick };
  }

  #trackDrag(element, downEvent, handler) {
    if (downEvent.button) return;
    const listeners = new AbortController();
    const addListener = (type, listener) => element.addEventListener(type, listener, { signal: listeners.signal });
    const finishDrag = (callback) => {
      listeners.abort();
      callback?.();
    };
    let hasMoved = false;
    element.setPointerCapture(downEvent.pointerId);
    addListener("pointermove", (event) => {
      hasMoved ||= Math.hypot(event.clientX - downEvent.clientX, event.clientY - downEvent.clientY) > DRAG_THRESHOLD_PX;
      if (hasMoved) handler.onMove(this.#locate(event));
    });
    addListener("pointerup", () => finishDrag(hasMoved ? handler.onDrop : handler.onClick));
    addListener("pointercancel", () => finishDrag(handler.onCancel));
  }

  #handleWheel(event) {
    event.preventDefault();
    const pointer = this.#locate(event);
    const pixelsPerUnit = event.deltaMode ? 30 : 1;
    const factor = Math.exp(clamp(event.deltaY * pixelsPerUnit * (event.ctrlKey ? 0.01 : 0.002), -0.5, 0.5));
    if (pointer.zone === "axis") {
      const size = clamp((this.high - this.low) * factor, MIN_VISIBLE_HEIGHT, 1);
      this.#setBand(pointer.height - ((pointer.height - this.low) * size) / (this.high - this.low), size);
    } else if (event.shiftKey || Math.abs(event.deltaX) > Math.abs(event.deltaY)) {
      this.setRange(this.start + (((event.deltaX || event.deltaY) * pixelsPerUnit) / this.box.width) * this.duration);
    } else {
      this.zoom(factor, pointer.seconds);
    }
  }
}
