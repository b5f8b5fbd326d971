% Runs a method on the streams that `oscmfh export` wrote, and saves its codes for `oscmfh run`.
% Run it in MATLAB or Octave, in the directory of seed-0.mat. Then add this to the config's methods:
%
%   - {label: External, codes: "DIRECTORY/codes/{bits}-{seed}-{round}.mat"}
%
% Replace the three numbered steps with your method. The one here gives each class a random code, and fits
% a ridge regression from each modality to those codes.

streams = dir('seed-*.mat');
[~, ~] = mkdir('codes');

for s = 1:numel(streams)
  data = load(streams(s).name);
  seed = sscanf(streams(s).name, 'seed-%d.mat');
  chunk_starts = [1, data.chunk_ends(1:end - 1) + 1];
  % oscmfh uses this checksum to reject codes from a different stream.
  stream_check = data.stream_check;

  % If some training rows lack a modality, has_image and has_text are false there, and the features are zero.
  is_complete = true(size(data.L_tr, 1), 1);
  if isfield(data, 'has_image')
    is_complete = data.has_image & data.has_text;
  end

  for bits = data.code_lengths
    rng(seed);
    B = zeros(0, bits);  % The codes of the training rows so far.
    seconds = zeros(1, 0);

    % 1. Initialise the model.
    class_codes = randn(size(data.L_tr, 2), bits);
    image_gram = 0.01 * eye(size(data.I_tr, 2));
    text_gram = 0.01 * eye(size(data.T_tr, 2));
    image_sums = 0;
    text_sums = 0;

    for t = 1:numel(data.chunk_ends)
      chunk = chunk_starts(t):data.chunk_ends(t);
      X = full(data.I_tr(chunk, :));
      Y = full(data.T_tr(chunk, :));
      L = data.L_tr(chunk, :);  % A row of zeros has no label.
      timer = tic;

      % 2. Learn from the chunk, and make the hash functions.
      new_codes = 2 * (L * class_codes > 0) - 1;
      B = [B; new_codes];
      is_pair = is_complete(chunk);
      X = X(is_pair, :);
      Y = Y(is_pair, :);
      new_codes = new_codes(is_pair, :);
      image_gram = image_gram + X' * X;
      text_gram = text_gram + Y' * Y;
      image_sums = image_sums + X' * new_codes;
      text_sums = text_sums + Y' * new_codes;
      image_weights = image_gram \ image_sums;
      text_weights = text_gram \ text_sums;

      seconds(t) = toc(timer);

      % 3. Encode the queries, and the database if the data has one separate from the training rows.
      q_img = full(data.I_te * image_weights) > 0;
      q_txt = full(data.T_te * text_weights) > 0;
      if isfield(data, 'I_db')
        r_img = full(data.I_db * image_weights) > 0;
        r_txt = full(data.T_db * text_weights) > 0;
      else
        r_img = B > 0;
        r_txt = B > 0;
      end

      name = fullfile('codes', sprintf('%d-%d-%d.mat', bits, seed, t));
      save(name, 'q_img', 'q_txt', 'r_img', 'r_txt', 'seconds', 'stream_check', '-v7');
    end
  end
end
