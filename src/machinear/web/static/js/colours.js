// Colours for labels, and the colour map of spectrograms.

import { clamp, isUnknown } from "./format.js";

export const BLUE = "#1f6feb";
export const GOOD = "#12926b";
export const WARN = "#d98e04";
export const BAD = "#d1343b";
export const MUTED = "#7d8899";
export const NAVY = "#101826";
const GREY = "#9aa7b8";
const LIGHT_RED = "#ff6b70";
const LABEL_COLOURS = [
  "#4c9aff",
  "#2fcf9b",
  "#f5b73d",
  "#f277b6",
  "#a98bff",
  "#3fd0e0",
  "#ff8f5a",
  "#b5d94c",
  "#d8a98a",
];
const GREEN_INDEX = 1;
const GOLDEN_ANGLE_DEG = 137.508; // Successive hues at this angle never repeat.

const SILENT_LEVEL = 255; // The level of digital silence.
const BACKGROUND_QUANTILE = 0.6; // Of a band's levels, loudest first; just below the median power.
const PEAK_QUANTILE = 0.02; // Likewise; ignores a single click.
const MAX_DYNAMIC_RANGE_DB = 95; // Anything quieter is quantisation noise.
const MIN_RANGE_DB = 16; // Keeps plain noise from filling the colour map.
const RANGE_MARGIN_DB = 6; // Keeps the peaks from saturating.
const BLACK_OFFSET_DB = 4; // Keeps the background just visible.

/** Returns the colour with hue `index` times the golden angle, and a lightness from `lightnesses` in turn. */
function generateColour(index, lightnesses) {
  const hue = (215 + GOLDEN_ANGLE_DEG * index) % 360;
  const lightness = lightnesses[index % lightnesses.length];
  // HSL to RGB, at a saturation of 0.75.
  const formatChannel = (offset) => {
    const sector = (offset + hue / 30) % 12;
    const value =
      lightness - 0.75 * Math.min(lightness, 1 - lightness) * clamp(Math.min(sector - 3, 9 - sector), -1, 1);
    return Math.round(255 * value)
      .toString(16)
      .padStart(2, "0");
  };
  return `#${[0, 8, 4].map(formatChannel).join("")}`;
}

/** Returns a light colour, for use on a spectrogram. */
export const getLabelColour = (index) =>
  index < 0 ? GREY : (LABEL_COLOURS[index] ?? generateColour(index, [0.82, 0.52, 0.68]));

/** Returns a dark colour, for a chart on white. */
export const getSeriesColour = (index) => (index < 0 ? GREY : generateColour(index, [0.48, 0.3, 0.62]));

/** Returns the colour of `label` by its index in `labels`. Only `healthyLabels` are green. */
export function getStateColour(label, labels, healthyLabels = []) {
  if (healthyLabels.includes(label)) return LABEL_COLOURS[GREEN_INDEX];
  if (label === "anomalous" || label === "chatter") return LIGHT_RED;
  const index = labels.indexOf(label);
  return isUnknown(label) ? GREY : getLabelColour(index < GREEN_INDEX ? index : index + 1);
}

// From navy through violet and orange to pale yellow. Lightness rises throughout, and fastest at low levels.
const COLOUR_STOPS = [
  [9, 13, 26],
  [27, 24, 72],
  [84, 30, 124],
  [160, 46, 122],
  [226, 84, 86],
  [251, 160, 70],
  [252, 246, 190],
];
const COLOUR_MAP = Uint32Array.from({ length: 256 }, (_, shade) => {
  const position = (shade / 255) ** 0.8 * (COLOUR_STOPS.length - 1);
  const index = Math.min(Math.floor(position), COLOUR_STOPS.length - 2);
  const [red, green, blue] = COLOUR_STOPS[index].map((low, channel) =>
    Math.round(low + (position - index) * (COLOUR_STOPS[index + 1][channel] - low)),
  );
  return (255 << 24) | (blue << 16) | (green << 8) | red;
});

const computeQuantile = (values, fraction) =>
  values.toSorted((a, b) => a - b)[Math.floor(fraction * (values.length - 1))];

/**
 * Returns the `blackLevels` of each band and the `range` of the colour map, from typical columns of `levels`.
 * A level counts steps of `dbPerStep` below full scale. `flatten` removes the background's spectral slope.
 */
export function computeContrast(levels, bandCount, dbPerStep, flatten) {
  const columnCount = levels.length / bandCount;
  const sortedBands = Array.from({ length: bandCount }, (_, band) =>
    Uint8Array.from({ length: columnCount }, (__, column) => levels[column * bandCount + band]).sort(),
  );
  const typicalLevels = sortedBands.map((sorted) => {
    const lastAudibleIndex = sorted.findLastIndex((level) => level < SILENT_LEVEL);
    return sorted[Math.floor(BACKGROUND_QUANTILE * Math.max(0, lastAudibleIndex))];
  });
  const peakLevels = sortedBands.map((sorted) => sorted[Math.floor(PEAK_QUANTILE * columnCount)]);
  const floorLevel = Math.min(
    computeQuantile(typicalLevels, 0.98),
    Math.min(...peakLevels) + MAX_DYNAMIC_RANGE_DB / dbPerStep,
    240,
  );
  const backgroundLevels = typicalLevels.map((_, band) => {
    const radius = 3 + Math.round(band / 6);
    const neighbours = typicalLevels.slice(Math.max(0, band - radius), band + radius + 1);
    return flatten ? Math.min(computeQuantile(neighbours, 0.5), floorLevel) : floorLevel;
  });
  const peakHeights = peakLevels.map((level, band) => backgroundLevels[band] - level);
  const range =
    Math.max(computeQuantile(peakHeights, flatten ? 0.97 : 1), MIN_RANGE_DB / dbPerStep) + RANGE_MARGIN_DB / dbPerStep;
  return { blackLevels: backgroundLevels.map((level) => level + BLACK_OFFSET_DB / dbPerStep), range };
}

/** Returns a canvas of `rowCount` rows with the columns of `levels`. `getBand` maps a height in [0, 1] to a band. */
export function renderLevels(
  levels,
  bandCount,
  { blackLevels, range },
  rowCount = bandCount,
  getBand = (height) => height * bandCount,
) {
  const columnCount = levels.length / bandCount;
  const canvas = Object.assign(document.createElement("canvas"), { width: columnCount, height: rowCount });
  const image = new ImageData(columnCount, rowCount);
  const pixels = new Uint32Array(image.data.buffer);
  for (let row = 0; row < rowCount; row++) {
    const firstBand = clamp(Math.floor(getBand(row / rowCount) + 1e-6), 0, bandCount - 1);
    const lastBand = clamp(Math.floor(getBand((row + 1) / rowCount) + 1e-6) - 1, firstBand, bandCount - 1);
    for (let column = 0; column < columnCount; column++) {
      let max = 0;
      let sum = 0;
      for (let band = firstBand; band <= lastBand; band++) {
        const excess = Math.max(0, blackLevels[band] - levels[column * bandCount + band]);
        max = Math.max(max, excess);
        sum += excess;
      }
      // The mean alone would lose a thin line, and the maximum alone would brighten noise.
      const value = (max + sum / (lastBand - firstBand + 1)) / 2;
      pixels[(rowCount - 1 - row) * columnCount + column] = COLOUR_MAP[Math.min(255, ((255 * value) / range) | 0)];
    }
  }
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}
