// The form that simulates a detector's threshold on the last week's rows, and sets it.

import { buildUrl, getJson, sendJson } from "../api.js";
import { createRenderer, h, setChildren, showToast } from "../dom.js";
import { formatCount, formatDuration, formatTimestamp } from "../format.js";
import { renderCallout, renderField, renderTable } from "../widgets.js";
import { createNoteInput } from "./audit.js";

const MAX_LISTED_ALARMS = 8;

/** Returns the `element`, and `showModel` for each new entry of the sensor's `models`. */
export function createThresholdForm(sensor, model) {
  const input = h("input", { type: "number", min: 0.01, step: "any", required: "", onchange: simulateThreshold });
  const noteInput = createNoteInput();
  const title = h("summary");
  const result = h(".notes");
  const resetSlot = h("span");
  const applyButton = h(
    "button.primary",
    { disabled: true, onclick: () => setThreshold(simulatedThreshold) },
    "Use this threshold",
  );
  let currentThreshold;
  let simulatedThreshold;

  async function simulateThreshold() {
    applyButton.disabled = true;
    if (!input.reportValidity()) return;
    const threshold = Number(input.value);
    setChildren(result, h("p.muted", "Replaying the last week…"));
    const simulation = await getJson("sensors", sensor, "what-if", { model, threshold });
    if (threshold !== Number(input.value)) return;
    simulatedThreshold = threshold;
    applyButton.disabled = threshold === currentThreshold;
    setChildren(result, renderSimulation(simulation, threshold, currentThreshold));
  }

  async function setThreshold(threshold) {
    showModel(
      await sendJson("PUT", buildUrl("sensors", sensor, "threshold"), { model, threshold, note: noteInput.value }),
    );
    noteInput.value = "";
    showToast(`The threshold is now ${currentThreshold}.`);
    await simulateThreshold();
  }

  const showResetButton = createRenderer(
    resetSlot,
    (configured) => configured && h("button", { onclick: () => setThreshold(null) }, `Go back to ${configured}`),
  );

  function showModel({ threshold, configured_threshold }) {
    if (threshold !== currentThreshold) input.value = threshold;
    currentThreshold = threshold;
    title.textContent = `Threshold ${threshold}: try another`;
    showResetButton(configured_threshold !== threshold && configured_threshold);
  }

  const body = h(
    ".notes",
    h(".row.wide", renderField("Threshold", input), h("button", { onclick: simulateThreshold }, "Try it")),
    result,
    h(".row.wide", renderField("Note (optional)", noteInput), applyButton, resetSlot),
  );
  const element = h("details", { ontoggle: () => element.open && simulateThreshold() }, title, body);
  return { element, showModel };
}

function renderSimulation({ alarms, now, marked_true, marked_true_kept, heard_s }, threshold, currentThreshold) {
  if (!heard_s) return renderCallout("There are no scored rows yet to try it on.", "info");
  const comparison =
    threshold === currentThreshold ? "" : `, against ${now.toLocaleString("en")} at ${currentThreshold}`;
  const introduction = `In its last week (${formatDuration(heard_s)} of sound), ${threshold} would have raised `;
  const missedCount = marked_true - marked_true_kept;
  const rows = alarms
    .slice(-MAX_LISTED_ALARMS)
    .toReversed()
    .map(({ began, cleared, score }) => [
      formatTimestamp(began),
      cleared ? formatDuration(cleared - began) : "still active",
      score.toFixed(2),
    ]);
  return [
    h("p", introduction, h("b", formatCount(alarms.length, "alarm")), `${comparison}.`),
    missedCount > 0 &&
      renderCallout(
        `It would have missed ${missedCount} of the ${formatCount(marked_true, "alarm")} marked true.`,
        "bad",
      ),
    !missedCount &&
      marked_true > 0 &&
      renderCallout(`It keeps every alarm that was marked true (${marked_true}).`, "info"),
    rows.length > 0 && renderTable(["Began", "For", "Score"], rows),
  ];
}
