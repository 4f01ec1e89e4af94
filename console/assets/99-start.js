// Comes last, when every view is registered.

byId("skip").addEventListener("click", () => byId("view").focus());
connect();
