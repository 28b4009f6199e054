// Each move's wear: its trend over time, and its current status.

import { createScoreChart, joinSeries } from "../charts.js";
import { getSeriesColour } from "../colours.js";
import { createRenderer, h, setChildren } from "../dom.js";
import { formatTimestamp } from "../format.js";
import { renderCard, renderPill, renderSwatch, renderTable } from "../widgets.js";

// In order of urgency.
const STATUS_TONES = { alarm: "bad", watch: "warn", unknown: "", learning: "info", ok: "good" };
const getUrgencyRank = (row) => Object.keys(STATUS_TONES).indexOf(row.status);

/** Returns the `element`, `showTrends` for each move's rows over time, and `showLatest` for each move's newest row. */
export function createWearPanel(signal) {
  const element = h("div");
  const statusTable = h("div");
  let chart = null;
  let moves = [];

  function showTrends(trends, latestRows) {
    const newMoves = Object.keys(trends).sort();
    if (!newMoves.length) return;
    if (String(newMoves) !== String(moves)) {
      moves = newMoves;
      const lines = moves.map((move, index) => [move, getSeriesColour(index)]);
      chart = createScoreChart({ lines, spanGaps: true, legend: false }, signal);
      setChildren(
        element,
        renderCard(["Wear", h("small", "damage index, in dB over the baseline")], chart.element, statusTable),
      );
    }
    const series = moves.map((move) => {
      // A line ends at the move's newest row, which after a repair is not the highest of its span.
      const isNewer = latestRows[move]?.time > trends[move].at(-1).time;
      const rows = isNewer ? [...trends[move], latestRows[move]] : trends[move];
      return [rows.map((row) => row.time), rows.map((row) => row.score)];
    });
    chart.update(joinSeries(series));
  }

  function renderMove({ label, status, change, score, time }, isCurrent) {
    const index = moves.indexOf(label);
    const handlers = { onpointerenter: () => chart.focus(index), onpointerleave: () => chart.focus(-1) };
    return [
      h("span.named", handlers, renderSwatch(getSeriesColour(index)), label),
      renderPill(status, isCurrent || status !== "ok" ? STATUS_TONES[status] : ""),
      score?.toFixed(2) ?? "–",
      formatTimestamp(time),
      change ?? "",
    ];
  }

  const showTable = createRenderer(statusTable, ({ latestRows, isCurrent }) => {
    const rows = Object.values(latestRows).sort((first, second) => getUrgencyRank(first) - getUrgencyRank(second));
    const header = ["Move", isCurrent ? "Now" : "Last known", "Index (dB)", "Last heard", "What changed"];
    return renderTable(
      header,
      rows.map((row) => renderMove(row, isCurrent)),
    );
  });

  // `moves` is included so that the table is drawn again when their colours change.
  return { element, showTrends, showLatest: (latestRows, isCurrent) => showTable({ latestRows, isCurrent, moves }) };
}
