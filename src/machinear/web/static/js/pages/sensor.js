// One sensor: its live spectrogram, models, wear, gaps, audit trail and alarms.

import { getJson, getLiveJson, poll } from "../api.js";
import { buildLink, createRenderer, h, setChildren } from "../dom.js";
import { capitalize, formatContext, formatDuration, formatHertz, formatTimestamp } from "../format.js";
import { createAuditTrail } from "../watch/audit.js";
import { createAlarmList } from "../watch/list.js";
import { createLiveSpectrogram } from "../watch/live.js";
import { createModelPanel } from "../watch/models.js";
import { createReportButton } from "../watch/report.js";
import {
  formatAge,
  formatLevel,
  getCondition,
  isCurrent,
  isLive,
  listModelsWithRows,
  markDisconnected,
  POLL_INTERVAL_MS,
  renderStatePills,
  SLOW_POLL_INTERVAL_MS,
} from "../watch/status.js";
import { createWearPanel } from "../watch/wear.js";
import { renderCallout, renderCard, renderCrumb, renderHeading, renderTable } from "../widgets.js";

const MAX_LISTED_GAPS = 8;

export default async function showSensorPage(page, { name }, { signal }) {
  const pills = h("span.pills");
  const subtitle = h("span");
  const notice = h("div");
  const spectrogram = createLiveSpectrogram(name, signal);
  const spectrogramTitle = h("span", "Its sound");
  const modelList = h("div");
  const modelPanels = new Map();
  const wearPanel = createWearPanel(signal);
  const gapList = h("div");
  const auditTrail = createAuditTrail({ sensor: name });
  const alarmList = createAlarmList(name);
  const cards = [
    renderCard(spectrogramTitle, spectrogram.canvas),
    modelList,
    wearPanel.element,
    gapList,
    auditTrail.element,
  ];
  const mainColumn = h(".tall", cards);
  const actions = [pills, createReportButton(name)];
  const header = renderHeading(name, { above: renderCrumb("Watch", buildLink("watch")), below: subtitle, actions });
  setChildren(page, header, notice, h(".split.watch", mainColumn, alarmList.element));

  const showPills = createRenderer(pills, renderStatePills);
  const showGaps = createRenderer(gapList, renderGaps);
  let overview = { now: 0, sensors: [{ source: "", alarms: 0, models: [], latest: {} }], wear: {} };

  function showStatus(sensor) {
    const { now } = overview;
    const details = [
      sensor.area,
      sensor.source,
      sensor.rate_hz && formatHertz(sensor.rate_hz),
      formatLevel(sensor),
      isLive(sensor) && formatContext(sensor.context),
    ];
    subtitle.textContent = details.filter(Boolean).join(" · ");
    showPills({ alarmCount: sensor.alarms, ...getCondition(sensor, now) });
    setChildren(notice, sensor.detail && renderCallout(capitalize(sensor.detail), isLive(sensor) ? "info" : "warn"));
    mainColumn.classList.toggle("stale", !isCurrent(sensor, now));
    for (const panel of modelPanels.values()) panel.showStatus(sensor, now);
    wearPanel.showLatest(overview.wear, isCurrent(sensor, now));
    if (spectrogram.endTime) {
      const isRecent = isLive(sensor) && !formatAge(spectrogram.endTime, now);
      spectrogramTitle.textContent = isRecent
        ? "The last minute"
        : `The minute up to ${formatTimestamp(spectrogram.endTime)}`;
    }
  }

  async function updateStatus() {
    const response = await getLiveJson("overview", { sensor: name });
    if (!response.sensors.length) throw new Error(`The monitor has no sensor named “${name}”.`);
    overview = response;
    const [sensor] = overview.sensors;
    for (const model of listModelsWithRows(sensor)) {
      if (modelPanels.has(model.name)) continue;
      modelPanels.set(model.name, createModelPanel(name, model, signal));
      modelList.append(modelPanels.get(model.name).element);
    }
    showStatus(sensor);
  }

  async function updatePanels() {
    await Promise.all([spectrogram, alarmList, auditTrail, ...modelPanels.values()].map((part) => part.update()));
  }

  async function updateWearAndGaps() {
    wearPanel.showTrends(await getJson("sensors", name, "wear"), overview.wear);
    showGaps(await getJson("sensors", name, "gaps", { limit: MAX_LISTED_GAPS }));
  }

  await Promise.all([
    poll(updateStatus, POLL_INTERVAL_MS, signal, () => showStatus(markDisconnected(overview.sensors[0]))),
    poll(updatePanels, POLL_INTERVAL_MS, signal),
    poll(updateWearAndGaps, SLOW_POLL_INTERVAL_MS, signal),
  ]);
}

function renderGaps(gaps) {
  const rows = gaps.map(({ start, end, reason }) => [
    formatTimestamp(start),
    end ? formatDuration(end - start) : "ongoing",
    reason,
  ]);
  return rows.length > 0 && renderCard("Not heard", renderTable(["From", "For", "Why"], rows.toReversed()));
}
