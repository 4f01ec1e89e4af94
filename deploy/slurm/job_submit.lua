-- Rackward's submit filter. It gives each job that opts in a segment, from its slice, its workload class or
-- its size, and refuses a segment that leaves a rack no spare. docs/install/slurm.md explains how to install it.
--
-- One file serves two plugins, since job_submit/lua can read and set a segment only from Slurm 25.11.2:
--   JobSubmitPlugins=lua   as job_submit.lua, on the controller
--   CliFilterPlugins=lua   as cli_filter.lua, wherever jobs are submitted; needed before 25.11.2

-- Keep these in step with rackward.toml.
local site = {
    rack_size = 18,
    max_slice = 16,
    -- The first class that matches wins. One with no from_nodes must be named: class=moe.
    classes = {
        -- { name = "large", slice = 16, from_nodes = 128 },
        -- { name = "medium", slice = 4, from_nodes = 32 },
        -- { name = "small", slice = 1, from_nodes = 1 },
        { name = "moe", slice = 16 },
        { name = "dense", slice = 4 },
    },
    -- Partitions that a [[rules]] entry opts in, each with the rule's slice, or true: { train = 16 }.
    rules = {},
    -- Slurm's default partition, which cli_filter is not told.
    default_partition = "main",
    -- Partitions that the filter leaves alone.
    exempt = { admin = true },
    -- Partitions where Rackward chooses the nodes: { train = true }. It needs `place = true` in
    -- rackward.toml. Jobs get no segment there, and wait for Rackward if they opt in and have --exclusive.
    hold_and_pin = {},
    -- Seconds after which Slurm places such a job itself, unless Rackward is there to renew the wait.
    fail_open_after = 900,
}

---- The comment, read as Rackward reads it

-- The comment up to the end of the mark, and what follows that. Nil if the job has not opted in.
local function split_at_mark(comment)
    local padded = " " .. (comment or ""):lower()
    local at = padded:match("[%s;,]rackward:%s*()")
    if at then
        return comment:sub(1, at - 2), comment:sub(at - 1)
    end
    at = padded:match("[%s;,]rackward()%s*$")
    return at and comment:sub(1, at - 2) .. ":", ""
end

-- The words after the mark. One with no value is true.
local function words_of(comment)
    local head, rest = split_at_mark(comment)
    if not head then
        return nil
    end
    local words = {}
    for word in rest:lower():gsub("%s*,%s*", ","):match("^[^%s;]*"):gmatch("[^,]+") do
        local key, value = word:match("^(.-)=(.*)$")
        words[key or word] = value or true
    end
    return words
end

local function with_slice(comment, slice)
    local head, rest = split_at_mark(comment)
    return string.format("%sslice=%d%s%s", head, slice, rest == "" and "" or ",", rest)
end

---- The decision

local function refuse(...)
    error({ reason = "rackward: " .. string.format(...) })
end

local function count(words, key, least)
    local value = words[key]
    if value == nil then
        return nil
    end
    local number = value ~= true and #value <= 4 and value:match("^%d+$") and tonumber(value)
    if not number or number < least then
        refuse("%s in the comment needs a whole number from %d, as in %s=2.", key, least, key)
    end
    return number
end

-- The largest slice up to `limit` that, with its standbys, divides the job.
local function largest_slice(nodes, limit, standby)
    for slice = math.min(limit, site.max_slice, site.rack_size - standby), 1, -1 do
        if nodes % (slice + standby) == 0 then
            return slice
        end
    end
    refuse("%d nodes do not divide into slices with %d standbys each: change --nodes.", nodes, standby)
end

local function named_class(name)
    local names = {}
    for _, class in ipairs(site.classes) do
        if class.name:lower() == name then
            return class
        end
        names[#names + 1] = class.name
    end
    refuse("the comment names no known class: use one of %s.", table.concat(names, ", "))
end

local function slice_limit(job, class)
    if class then
        return class.slice
    elseif type(site.rules[job.partition]) == "number" then
        return site.rules[job.partition]
    end
    for _, sized in ipairs(site.classes) do
        if sized.from_nodes and job.nodes >= sized.from_nodes then
            return sized.slice
        end
    end
end

-- For a job whose slice nothing limits: whether Slurm alone would keep it in larger parts than `slice`,
-- and then their size, if they are alike.
local function kept_larger(nodes, slice)
    if 2 * site.max_slice <= site.rack_size then
        return false
    end
    local racks = math.ceil(nodes / site.rack_size)
    for size = site.rack_size, slice + 1, -1 do
        if nodes % size == 0 then
            return true, size
        end
    end
    return slice < site.max_slice and slice * racks < nodes
end

local function check_size(slice, standby, nodes)
    local segment, spares = slice + standby, site.rack_size - site.max_slice
    if slice > site.max_slice or segment > site.rack_size then
        local cost = string.format("does not fit a rack of %d", site.rack_size)
        if segment <= site.rack_size then
            cost = string.format(
                "leaves %d of a rack's %d nodes spare, so fault number %d there stops the job",
                site.rack_size - slice, site.rack_size, site.rack_size - slice + 1)
        end
        refuse("a segment of %d %s. Use --segment=%d, or keep standbys in the job: --segment=%d "
            .. "--comment=rackward:slice=%d,standby=%d",
            segment, cost, site.max_slice, site.rack_size, site.max_slice, spares)
    elseif slice < 1 then
        refuse("standby=%d leaves no rank in a segment of %d: use a larger segment.", standby, segment)
    elseif nodes and nodes % segment ~= 0 then
        refuse("%d nodes are not a multiple of %d (slice=%d, standby=%d): change --nodes or the slice.",
            nodes, segment, slice, standby)
    end
end

local function check_least(least, slice, standby, nodes)
    local ranks = nodes and slice and math.floor(nodes / (slice + standby)) * slice or nodes
    if least and ranks and least > ranks then
        refuse("min-nodes=%d is more than the job's %d nodes%s: lower it.",
            least, ranks, standby > 0 and " besides its standbys" or "")
    end
end

-- What to change on a job, which has a comment, a partition, and nodes and a segment if it gave them.
local function decide(job)
    local words = words_of(job.comment)
    local given = words or {}
    local slice, standby = count(given, "slice", 1), count(given, "standby", 0) or 0
    local class = given.class and named_class(given.class)
    local least = count(given, "min-nodes", 1) or count(given, "min_nodes", 1)
    check_least(least, slice, standby, job.most_nodes or job.nodes)
    local pinned = site.hold_and_pin[job.partition]
    if job.segment then
        -- Slurm does not cut up a job that is smaller than its segment.
        local segment = math.min(job.segment, job.nodes or job.segment)
        if slice and slice + standby ~= segment then
            refuse("the segment is %d, but the comment has slice=%d and %d standbys: leave out --segment.",
                segment, slice, standby)
        end
        slice = segment - standby
    elseif not slice and job.nodes and (words or site.rules[job.partition]) then
        local limit = slice_limit(job, class)
        slice = largest_slice(job.nodes, limit or site.max_slice, standby)
        local larger, size = kept_larger(job.nodes, slice)
        if larger and not limit and standby == 0 then
            -- The comment gets no slice, since one above max_slice may not be asked for.
            return { wait = pinned and words ~= nil, segment = not pinned and size or nil }
        end
    end
    if not slice then
        return {}
    end
    check_size(slice, standby, job.nodes)
    return {
        wait = pinned and words ~= nil and standby == 0,
        segment = not job.segment and not pinned and slice + standby or nil,
        -- Rackward cannot read the segment back from every Slurm, but can always read the comment.
        comment = words and not words.slice and with_slice(job.comment, slice) or nil,
    }
end

-- The changes, or nil and the reason for a refusal.
local function review(job)
    -- Rackward's test of nodes names them all, and only Rackward gets into its reservation.
    if site.exempt[job.partition] or (job.reservation or ""):match("^rackward_[^,]+%.test%-[%w-]+$") then
        return {}
    end
    local ok, result = pcall(decide, job)
    if ok then
        return result
    elseif type(result) == "table" then
        return nil, result.reason
    end
    -- A mistake in `site` must not close the cluster to new jobs.
    slurm.log_error("rackward: the submit filter failed, and left a job as it was: %s", tostring(result))
    return {}
end

local function if_set(number, unset)
    return number and number > 0 and number < unset and number or nil
end

---- job_submit/lua

local function default_partition(partitions)
    for name, partition in pairs(partitions) do
        if partition.flag_default == 1 then
            return name
        end
    end
end

-- A start time lapses, and leaves every hold the owner's. The mark proves that this one is Rackward's, and
-- keeps the owner's --begin.
local function wait_for_rackward(request)
    local now, begin = os.time(), math.floor(request.begin_time or 0)
    local lapses = math.max(now, begin) + site.fail_open_after
    local after = begin > now and string.format(" after=%d", begin) or ""
    local mark = string.format("rackward[pool=default gen=0 waiting=0@0 until=%d%s]", lapses, after)
    request.begin_time = lapses
    request.admin_comment = request.admin_comment and request.admin_comment .. " " .. mark or mark
end

function slurm_job_submit(request, partitions, _)
    local sees_segment = request.segment_size ~= nil
    local changes, reason = review({
        comment = request.comment,
        reservation = request.reservation,
        partition = request.partition or default_partition(partitions) or "",
        nodes = if_set(request.min_nodes, slurm.NO_VAL),
        most_nodes = if_set(request.max_nodes, slurm.NO_VAL),
        segment = if_set(request.segment_size, slurm.NO_VAL16),
    })
    if not changes then
        slurm.log_user("%s", reason)
        return slurm.ERROR
    end
    if sees_segment and changes.segment then
        request.segment_size = changes.segment
    end
    -- Without sight of the segment, a slice that was worked out here could contradict it.
    if sees_segment and changes.comment then
        request.comment = changes.comment
    end
    -- Rackward places only single jobs on whole nodes. Any other would wait in vain.
    local single = request.het_job_offset == slurm.NO_VAL and not request.array_inx
    if changes.wait and single and request.shared == slurm.JOB_SHARED_NONE then
        wait_for_rackward(request)
    end
    return slurm.SUCCESS
end

function slurm_job_modify()
    return slurm.SUCCESS
end

---- cli_filter/lua

function slurm_cli_pre_submit(options, _)
    if options.type == "srun" and (tonumber(options.jobid) or os.getenv("SLURM_JOB_ID")) then
        return slurm.SUCCESS -- a step of a job that has its nodes already
    end
    local changes, reason = review({
        comment = options.comment,
        reservation = options.reservation,
        partition = options.partition or site.default_partition,
        nodes = if_set(tonumber((options.nodes or ""):match("^%d+")), slurm.NO_VAL),
        most_nodes = if_set(tonumber((options.nodes or ""):match("^%d+%-(%d+)")), slurm.NO_VAL),
        segment = if_set(tonumber(options.segment), slurm.NO_VAL16),
    })
    if not changes then
        slurm.log_error("%s", reason)
        return slurm.ERROR
    end
    if changes.segment then
        options.segment = string.format("%d", changes.segment)
    end
    if changes.comment then
        options.comment = changes.comment
    end
    return slurm.SUCCESS
end

function slurm_cli_setup_defaults()
    return slurm.SUCCESS
end

function slurm_cli_post_submit()
    return slurm.SUCCESS
end
