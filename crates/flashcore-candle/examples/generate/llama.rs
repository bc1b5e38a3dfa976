//! A Llama decoder in f32, whose caller supplies the attention.

use std::collections::HashMap;
use std::path::Path;

use candle_core::{D, DType, Device, Error, Result, Tensor, bail};
use serde_json::Value;

pub struct Llama {
    pub layers: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub device: Device,
    epsilon: f64,
    rope_theta: f64,
    weights: HashMap<String, Tensor>,
}

impl Llama {
    /// Reads `config.json` and `model.safetensors`.
    pub fn load(folder: &Path, device: &Device) -> Result<Self> {
        let path = folder.join("config.json");
        let text = std::fs::read(&path).map_err(|error| Error::from(error).with_path(&path))?;
        let config: Value = serde_json::from_slice(&text).map_err(Error::msg)?;
        if config["model_type"] != "llama" || !config["rope_scaling"].is_null() || config["attention_bias"] == true {
            bail!("{}: expected a Llama model with no rope_scaling and no attention_bias", path.display());
        }
        let number = |name: &str| config[name].as_f64().ok_or_else(|| Error::msg(format!("the config lacks {name}")));
        let stored = candle_core::safetensors::load(folder.join("model.safetensors"), device)?;
        let weights = stored.into_iter().map(|(name, weight)| Ok((name, weight.to_dtype(DType::F32)?)));
        Ok(Self {
            layers: number("num_hidden_layers")? as usize,
            kv_heads: number("num_key_value_heads")? as usize,
            head_size: (number("hidden_size")? / number("num_attention_heads")?) as usize,
            device: device.clone(),
            epsilon: number("rms_norm_eps")?,
            rope_theta: number("rope_theta")?,
            weights: weights.collect::<Result<_>>()?,
        })
    }

    /// The last hidden states of rows of `tokens` that begin at `starts`. `attend` takes the layer's number, and `q`,
    /// `k` and `v` of `[batch, tokens, heads, head size]`.
    pub fn hidden(
        &self,
        tokens: &[Vec<u32>],
        starts: &[usize],
        attend: impl Fn(usize, &Tensor, &Tensor, &Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let tokens = Tensor::new(tokens.to_vec(), &self.device)?;
        let (batch, count) = tokens.dims2()?;
        let angles = self.angles(starts, count)?;
        let (cos, sin) = (angles.cos()?, angles.sin()?);
        let rotate = |x: Tensor| {
            let halves = x.chunk(2, D::Minus1)?;
            x.broadcast_mul(&cos)? + Tensor::cat(&[&halves[1].neg()?, &halves[0]], D::Minus1)?.broadcast_mul(&sin)?
        };
        let mut x = self.weight("model.embed_tokens")?.embedding(&tokens.flatten_all()?)?;
        for layer in 0..self.layers {
            let weight = |name: &str| self.weight(&format!("model.layers.{layer}.{name}"));
            let linear = |name: &str, x: &Tensor| x.matmul(&weight(name)?.t()?);
            let normed = self.norm(&x, weight("input_layernorm")?)?;
            let heads = |name: &str| linear(name, &normed)?.reshape((batch, count, (), self.head_size));
            let (q, k) = (rotate(heads("self_attn.q_proj")?)?, rotate(heads("self_attn.k_proj")?)?);
            let attended = attend(layer, &q, &k, &heads("self_attn.v_proj")?)?;
            x = (x + linear("self_attn.o_proj", &attended.reshape((batch * count, ()))?)?)?;
            let normed = self.norm(&x, weight("post_attention_layernorm")?)?;
            let gated = (linear("mlp.gate_proj", &normed)?.silu()? * linear("mlp.up_proj", &normed)?)?;
            x = (x + linear("mlp.down_proj", &gated)?)?;
        }
        x.reshape((batch, count, ()))
    }

    /// `hidden` is `[rows, hidden size]`.
    pub fn logits(&self, hidden: &Tensor) -> Result<Tensor> {
        let head = self.weight("lm_head").or_else(|_| self.weight("model.embed_tokens"))?;
        self.norm(hidden, self.weight("model.norm")?)?.matmul(&head.t()?)
    }

    fn weight(&self, name: &str) -> Result<&Tensor> {
        self.weights.get(&format!("{name}.weight")).ok_or_else(|| Error::CannotFindTensor { path: name.into() })
    }

    fn norm(&self, x: &Tensor, gain: &Tensor) -> Result<Tensor> {
        x.broadcast_div(&(x.sqr()?.mean_keepdim(D::Minus1)? + self.epsilon)?.sqrt()?)?.broadcast_mul(gain)
    }

    /// The rotary embedding's angles, `[batch, tokens, 1, head size]`.
    fn angles(&self, starts: &[usize], count: usize) -> Result<Tensor> {
        let pairs = self.head_size / 2;
        let frequency = |column: usize| self.rope_theta.powf(-((column % pairs) as f64) / pairs as f64);
        let positions = starts.iter().flat_map(|&start| start..start + count);
        let angles =
            positions.flat_map(|at| (0..self.head_size).map(move |column| (at as f64 * frequency(column)) as f32));
        Tensor::from_iter(angles, &self.device)?.reshape((starts.len(), count, 1, self.head_size))
    }
}
