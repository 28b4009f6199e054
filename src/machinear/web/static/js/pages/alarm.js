// One alarm: its clip and spectra, the actions on it, and its audit trail.

import { buildUrl, getJson, getLiveJson, poll, sendJson } from "../api.js";
import { createSpectrumChart } from "../charts.js";
import { createClipPlayer } from "../clip.js";
import { buildLink, createIcon, createRenderer, h, setChildren } from "../dom.js";
import { formatCount, formatDuration, formatPercent, formatTimestamp } from "../format.js";
import { createAuditTrail, createNoteInput } from "../watch/audit.js";
import { renderAlarmPills } from "../watch/list.js";
import { POLL_INTERVAL_MS } from "../watch/status.js";
import { renderCallout, renderCard, renderCrumb, renderField, renderHeading, renderPill } from "../widgets.js";

const SHELF_CHOICES = [
  [3600, "1 hour"],
  [8 * 3600, "8 hours"],
  [86400, "1 day"],
  [7 * 86400, "1 week"],
];

export default async function showAlarmPage(page, { id }, { signal }) {
  const initial = await getJson("alarms", id);
  const pills = h("span.pills");
  const notice = h("div");
  const evidence = h("div");
  const noteInput = createNoteInput();
  const actions = h(".decide");
  const actionResult = h(".notes", { role: "status" });
  const details = h("dl.properties");
  const auditTrail = createAuditTrail({ alarm: id });

  async function performAction(action, body) {
    try {
      const result = await sendJson("POST", buildUrl("alarms", id, action), { ...body, note: noteInput.value });
      noteInput.value = "";
      if (action === "mark") setChildren(actionResult, renderMarkResult(result));
      await update();
    } catch (error) {
      setChildren(actionResult, renderCallout(error.message, "bad"));
    }
  }

  const showPills = createRenderer(pills, (alarm) =>
    alarm ? renderAlarmPills(alarm) : renderPill("No contact", "bad"),
  );
  const showNotice = createRenderer(notice, (text) => text && renderCallout(`Marked false, and still active. ${text}`));
  const showDetails = createRenderer(details, renderDetails);
  const showActions = createRenderer(actions, (alarm) => renderActions(alarm, performAction, actionResult));
  // The clip and the spectra are stored a few seconds after the alarm itself.
  const showEvidence = createRenderer(evidence, ({ spectra, changeS }) =>
    renderEvidence(initial, spectra, changeS, signal),
  );

  function showAlarm({ spectra, ...alarm }) {
    const { acknowledged, shelved_until, verdict, clip_start, kind, adaptable } = alarm;
    showPills(alarm);
    showNotice(alarm.clear_condition);
    showDetails(alarm);
    showActions({ acknowledged, shelved_until, verdict, clip_start, kind, adaptable });
    showEvidence({ spectra, changeS: clip_start === null ? null : alarm.clip_change_s });
  }

  let requestCount = 0;
  async function update() {
    const requestNumber = ++requestCount;
    const [alarm] = await Promise.all([getLiveJson("alarms", id), auditTrail.update()]);
    if (requestNumber === requestCount) showAlarm(alarm);
  }

  const sensorCrumb =
    initial.sensor !== "monitor" && renderCrumb(initial.sensor, buildLink("sensor", { name: initial.sensor }));
  const header = renderHeading(initial.message, {
    above: [renderCrumb("Watch", buildLink("watch")), sensorCrumb],
    below: pills,
  });
  const actionCard = renderCard(null, renderField("Note (optional)", noteInput), actions);
  setChildren(
    page,
    header,
    notice,
    h(".split", evidence, h("div", actionCard, renderCard(null, details), auditTrail.element)),
  );
  showAlarm(initial);
  return poll(update, POLL_INTERVAL_MS, signal, () => showPills(null));
}

function renderActions({ acknowledged, shelved_until, verdict, clip_start, kind, adaptable }, performAction, result) {
  const renderMarkButton = (real, text) =>
    h("button", { "aria-pressed": String(verdict === real), onclick: () => performAction("mark", { real }) }, text);
  const renderShelveButton = ([duration_s, text]) =>
    h("button", { onclick: () => performAction("shelve", { duration_s }) }, text);
  const hints = [
    adaptable && "If it is normal, the detector learns this sound at once, unless a true alarm would then pass.",
    kind === "wear" && "A false mark makes the monitor learn a new baseline.",
    clip_start !== null && kind !== "sensor" && "Either answer saves the clip as a labelled example to train on.",
  ];
  return [
    h(
      "button",
      {
        class: acknowledged ? "" : "primary",
        disabled: Boolean(acknowledged),
        onclick: () => performAction("acknowledge"),
      },
      createIcon("check"),
      acknowledged ? "Acknowledged" : "Acknowledge",
    ),
    h(
      "div",
      h("h3", "Was it real?"),
      h(
        ".row.even",
        renderMarkButton(true, "True alarm"),
        renderMarkButton(false, adaptable ? "This is normal" : "False alarm"),
      ),
      h("small", hints.filter(Boolean).join(" ")),
      verdict !== null &&
        h("button.text", { onclick: () => performAction("mark", { real: null }) }, "Take the answer back"),
      result,
    ),
    h(
      "div",
      h("h3", "Shelve its notifications"),
      h(".row.even", (shelved_until ? [[0, "Unshelve"]] : SHELF_CHOICES).map(renderShelveButton)),
    ),
  ];
}

function renderDetails({ began, raised, cleared, acknowledged, score, rule, kind }) {
  const pairs = [
    ["Began", formatTimestamp(began)],
    ["Raised", `${formatDuration(raised - began)} later`],
    ["Cleared", cleared && `${formatTimestamp(cleared)}, after ${formatDuration(cleared - began)}`],
    ["Acknowledged", acknowledged && formatTimestamp(acknowledged)],
    ["Rule", rule.startsWith(kind) ? rule : `${rule} (${kind})`],
    ["Score", score?.toFixed(2)],
  ];
  return pairs.filter(([, value]) => value).map(([term, value]) => h("div", h("dt", term), h("dd", value)));
}

/** `changeS` is the offset of the change in the clip, or null if there is no clip. */
function renderEvidence({ id, kind, active }, spectra, changeS, signal) {
  const renderMissing = (noun) => h("p.muted", `No ${noun} is stored for this alarm${active ? ", or not yet" : ""}.`);
  const clipUrl = buildUrl("alarms", id, "clip");
  const downloadLink = h(
    "a.button.small.plain",
    { href: clipUrl, download: `${id}.flac` },
    createIcon("download"),
    "Download",
  );
  const mark = [changeS, kind === "wear" ? "the move now" : "change began"];
  const player = changeS !== null && createClipPlayer(clipUrl, signal, { height: 72, mark });
  return [
    renderCard(["The sound, before and after", player && downloadLink], player || renderMissing("sound")),
    renderCard(
      ["The spectrum, before and after", spectra && h("small", "dB against Hz")],
      spectra ? createSpectrumChart(spectra, ["Before", "After"], signal, 280) : renderMissing("spectrum"),
    ),
  ];
}

/** Describes what a mark did to the detector and to the examples. */
function renderMarkResult({ verdict, example, adaptation, not_adapted, kind }) {
  const { before, after, faults = [], undone = [] } = adaptation ?? {};
  const faultFractions = faults
    .map((fault) => `${formatPercent(fault.before)} → ${formatPercent(fault.after)}`)
    .join(", ");
  return [
    before !== after &&
      renderCallout(
        `The detector flagged ${formatPercent(before)} of this sound before, and flags ${formatPercent(after)} now.`,
        "info",
      ),
    verdict === false &&
      faults.length > 0 &&
      renderCallout(
        `It still flags the ${formatCount(faults.length, "alarm")} marked true: ${faultFractions}.`,
        "info",
      ),
    undone.length > 0 &&
      renderCallout(`It has unlearnt ${formatCount(undone.length, "false alarm")} that would have let this pass.`),
    verdict === false && kind === "detector" && not_adapted && renderCallout(`Nothing was learnt: ${not_adapted}.`),
    example && h("small", `Saved as ${example}`),
  ];
}
