// Prefect's UI stops polling a run's log, tasks and graph as soon as it sees a final state, so it
// misses whatever arrived since its last poll. It does refetch everything when the tab becomes
// visible, so send that event whenever the state of the run on the page changes.
(() => {
  const lastStates = new Map();
  const originalFetch = window.fetch;
  window.fetch = async (...args) => {
    const response = await originalFetch(...args);
    if (response.ok && /\/api\/(flow|task)_runs\/[0-9a-f-]{36}$/.test(response.url)) {
      response.clone().json().then((run) => {
        const hasChanged = lastStates.has(run.id) && lastStates.get(run.id) !== run.state_id;
        lastStates.set(run.id, run.state_id);
        // The UI does not refetch data that is less than a second old.
        if (hasChanged) setTimeout(() => window.dispatchEvent(new Event("visibilitychange")), 1200);
      }, () => {});
    }
    return response;
  };
})();
